"""Problem + GPU description -> Plan. Pure functions; no CUDA calls and no torch."""
