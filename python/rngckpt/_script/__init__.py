"""Snapshots of a script that no framework drives."""
