"""Local models that grade responses: a judge and a reward model."""
