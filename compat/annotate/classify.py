"""`python -m annotate.classify`."""

import sys

from riffle.cli.toolkit import classify as main

if __name__ == "__main__":
    sys.exit(main())
