"""Trains from a config file: python -m experiments.train --config=configs/gsm8k.py"""

import sys

from rljax import cli

if __name__ == "__main__":
    sys.exit(cli.main(["train", *sys.argv[1:]]))
