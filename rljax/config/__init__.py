"""The settings of a run.

Users edit a ConfigDict from `recipes.recipe`. `validation.validate` checks it once, and turns it
into the frozen dataclasses of `fields`, which the rest of the package reads.
"""
