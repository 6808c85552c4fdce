"""What the commands share: flags, the files that flags name, and errors without tracebacks."""
