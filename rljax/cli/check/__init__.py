"""`rljax check`: whether this host's devices run rljax correctly, and how fast."""
