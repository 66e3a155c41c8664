"""The loop, and all that it needs between finished responses and new weights."""
