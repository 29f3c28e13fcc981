"""A loader's position. `tracker` saves and restores it, by one of the `strategies`."""
