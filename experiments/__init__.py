"""Programs over the library. Run one with `python -m experiments.NAME`."""
