"""The cost model: how long a launch takes on each architecture."""
