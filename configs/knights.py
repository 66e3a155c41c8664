"""SortedRL on its paper's task, Knights and Knaves, at a laptop's size."""

from ml_collections import ConfigDict

import rljax


def get_config() -> ConfigDict:
    config = rljax.recipe("sorted_rl")
    config.workdir = "runs/knights"
    config.data.train = "knights"
    config.rewards = "knights"
    return config
