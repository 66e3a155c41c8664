"""A task and a model small enough to compare the methods on a laptop. See docs/results.md."""
