"""What this machine has installed. Builds and the run time both ask, and neither needs torch."""
