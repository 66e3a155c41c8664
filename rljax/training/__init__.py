"""A run: its loop, its logs, its evaluations and its report."""
