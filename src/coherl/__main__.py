"""`python -m coherl ...` is `coherl ...`."""

import sys

from coherl.cli import main

if __name__ == "__main__":
    sys.exit(main())
