"""`python -m tools.download_models`."""

import sys

from riffle.cli.toolkit import download_models as main

if __name__ == "__main__":
    sys.exit(main())
