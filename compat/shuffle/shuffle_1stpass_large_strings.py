"""Pass 1 of the shuffle: scatter Parquet rows, of any length, under BASE/_piles."""

import sys
from collections.abc import Sequence

from riffle.cli.toolkit import first_pass_parser, run
from riffle.toolkit.first_pass import first_pass


def main(argv: Sequence[str] | None = None) -> int:
    return run(first_pass_parser("shuffle.shuffle_1stpass_large_strings", __doc__), argv, first_pass, progress=True)


if __name__ == "__main__":
    sys.exit(main())
