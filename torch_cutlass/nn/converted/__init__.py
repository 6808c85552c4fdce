"""What runs in place of a module's own `forward`, and when it must not."""
