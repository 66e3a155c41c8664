"""One decoder for sampling and training, and its exchange with Hugging Face checkpoints."""
