"""`python -m annotate.count_docs`."""

import sys

from riffle.cli.toolkit import count_docs as main

if __name__ == "__main__":
    sys.exit(main())
