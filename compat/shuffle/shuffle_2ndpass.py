"""Pass 2 of the shuffle: write the piles as JSONL shards under BASE/_jsonl."""

import sys
from collections.abc import Sequence

from riffle.cli.toolkit import make_parser, run
from riffle.toolkit.second_pass import second_pass


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("shuffle.shuffle_2ndpass", __doc__, "--workers", "--memory")
    parser.add_argument("--base", required=True, help="as in pass 1")
    parser.add_argument("--num-piles", required=True, type=int, metavar="M", help="as in pass 1")
    parser.add_argument("--lines-per-shard", type=int, default=100_000, metavar="N", help="default: 100000")
    parser.add_argument("--seed", type=int, default=42, help="default: 42. The seed of pass 1 is the quickest")
    return run(parser, argv, second_pass, progress=True)


if __name__ == "__main__":
    sys.exit(main())
