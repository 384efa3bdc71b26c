"""`python -m annotate.annotate_v2`."""

import sys

from riffle.cli.toolkit import annotate_v2 as main

if __name__ == "__main__":
    sys.exit(main())
