"""`python -m shuffle.shuffle_1stpass`."""

import sys

from riffle.cli.toolkit import shuffle_1stpass as main

if __name__ == "__main__":
    sys.exit(main())
