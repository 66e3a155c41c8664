"""One training step of the same size, in rljax, TRL and Tunix."""
