"""Profiling and cleaning a data file before it is trained on."""
