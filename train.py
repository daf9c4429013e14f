"""`python train.py ...` is `coherl train ...`."""

import sys

from coherl.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
