"""The plain data in the user's objects: noted when training starts, saved if it has changed, and put back."""
