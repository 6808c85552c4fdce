"""Spec -> C++ source or DSL export -> cached objects -> pack."""
