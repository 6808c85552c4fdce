"""Installs the package as its users do, and runs it away from the checkout."""
