"""Report on each row group of a Parquet file, and keep what can be read."""

import sys
from collections.abc import Sequence

from riffle.cli.toolkit import make_parser, run
from riffle.inspect.salvage import salvage


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("shuffle.salvage_parquet", __doc__)
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--salvage-output", dest="output", metavar="NEW", help="a new file for what can be read")
    parser.add_argument(
        "--no-drop-bad-columns",
        dest="drop_bad_columns",
        action="store_false",
        help="drop a damaged row group, rather than make its lost values null",
    )
    return run(parser, argv, salvage)


if __name__ == "__main__":
    sys.exit(main())
