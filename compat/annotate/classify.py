"""Sort annotated Parquet into five quality categories, in the training schema."""

import sys
from collections.abc import Sequence

from riffle.cli.toolkit import make_parser, run
from riffle.toolkit.classify import classify


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("annotate.classify", __doc__, "--workers", "--update")
    parser.add_argument("input", metavar="INPUT", help="a folder of annotated Parquet files")
    parser.add_argument("output", metavar="OUTPUT", help="gets a folder for each category")
    parser.add_argument("--breaks-dir", metavar="DIR", help="holds a breaks_*.json for each of the three scores")
    return run(parser, argv, classify, progress=True)


if __name__ == "__main__":
    sys.exit(main())
