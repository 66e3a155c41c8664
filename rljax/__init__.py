"""Reinforcement learning on language models, in JAX."""
