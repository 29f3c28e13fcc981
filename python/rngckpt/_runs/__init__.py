"""Tells the runs of a job apart, so that each starts alike and finds its own checkpoints after a requeue."""
