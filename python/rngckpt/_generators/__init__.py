"""Random number generators: their kinds, finding them in objects, and those that the program registers."""
