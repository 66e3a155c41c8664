"""Prompts from files, Python lists and built-in tasks."""

from rljax.data.sources import load

__all__ = ["load"]
