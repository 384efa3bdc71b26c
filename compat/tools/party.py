"""`python -m tools.party`."""

import sys

from riffle.cli.party import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], "python -m tools.party"))
