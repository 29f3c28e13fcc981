"""The state of a running program."""
