"""The epilogues that ship. Each file here adds its `OPERATIONS` to the catalog.

Stored tuning entries hold the names of operations and of ports.
"""
