"""Saving and restoring the parts of a run on all ranks together."""
