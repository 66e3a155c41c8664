"""Saving, restoring and exporting: checkpoints, run folders, and the models that a run uses."""
