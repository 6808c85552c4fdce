"""Plans syrk, syr2k, symm and trmm."""
