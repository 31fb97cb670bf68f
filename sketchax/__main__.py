"""`python -m sketchax` is the `sketchax` command."""

import sys

from sketchax.cli import main

if __name__ == "__main__":
    sys.exit(main())
