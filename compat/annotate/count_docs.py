"""Count the Parquet rows under each immediate subfolder, and write BASE/document_counts.json."""

import sys
from collections.abc import Sequence

from riffle.cli.toolkit import make_parser, run
from riffle.toolkit.count_docs import count_docs


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("annotate.count_docs", __doc__, "--workers")
    parser.add_argument("base", metavar="BASE")
    return run(parser, argv, count_docs, progress=True)


if __name__ == "__main__":
    sys.exit(main())
