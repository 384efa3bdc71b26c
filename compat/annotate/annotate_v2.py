"""Add the six model columns to each JSONL file, as one Parquet file. A rerun skips finished files."""

import sys
from collections.abc import Sequence

from riffle.cli.toolkit import UNUSED, make_parser, run
from riffle.toolkit.annotate_files import annotate_files


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("annotate.annotate_v2", __doc__, "--workers", "--device", "--dtype")
    parser.add_argument("--input-dir", required=True, metavar="DIR")
    parser.add_argument("--output-dir", required=True, metavar="DIR", help="outside the input")
    parser.add_argument("--glob", default="**/*.jsonl", help="the files below --input-dir (default: **/*.jsonl)")
    parser.add_argument("--text-field", default="text", metavar="F", help="`messages` means the first one's content")
    parser.add_argument("--batch-size", type=int, metavar="N", help=UNUSED)
    parser.add_argument("--compression", choices=["none", "gzip"], help=UNUSED)
    parser.add_argument("--memory-efficient-attention", action="store_true", help=UNUSED)
    return run(parser, argv, annotate_files, progress=True)


if __name__ == "__main__":
    sys.exit(main())
