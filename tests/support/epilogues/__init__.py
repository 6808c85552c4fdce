"""Random epilogues, their float64 reference, and the DSL's epilogue code run on the CPU."""
