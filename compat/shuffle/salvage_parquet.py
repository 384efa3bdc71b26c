"""`python -m shuffle.salvage_parquet`."""

import sys

from riffle.cli.toolkit import salvage_parquet as main

if __name__ == "__main__":
    sys.exit(main())
