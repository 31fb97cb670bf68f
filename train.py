"""The same command as `sketchax train`."""

import sys

from sketchax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
