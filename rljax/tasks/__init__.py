"""Tasks: their rows and rewards, their prompts as tokens, and the scoring of their responses."""
