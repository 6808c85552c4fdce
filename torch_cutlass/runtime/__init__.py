"""Options, loaded packs, tuning, and the Python half of the launcher."""
