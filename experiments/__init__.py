"""Studies and benchmarks that use rljax. Run one with `python -m experiments.NAME`."""
