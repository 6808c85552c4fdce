"""Ways to run the Blackwell kernel without a Blackwell GPU."""
