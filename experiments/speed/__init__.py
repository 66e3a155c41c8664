"""The parts of the benchmark that time rljax by itself, against the machine's limits."""
