"""`python -m shuffle.shuffle_2ndpass`."""

import sys

from riffle.cli.toolkit import shuffle_2ndpass as main

if __name__ == "__main__":
    sys.exit(main())
