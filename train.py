"""`python train.py OVERRIDES` is `lmaudit train OVERRIDES`."""

import sys

from lmaudit.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
