"""`python -m shuffle.shuffle_1stpass_large_strings`."""

import sys

from riffle.cli.toolkit import shuffle_1stpass_large_strings as main

if __name__ == "__main__":
    sys.exit(main())
