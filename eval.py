"""`python eval.py ...` is `coherl eval ...`."""

import sys

from coherl.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
