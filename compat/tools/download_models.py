"""Download the six models, and pin their revisions in a lock file."""

import sys
from collections.abc import Sequence

from riffle.annotators.pull import pull
from riffle.cli.toolkit import make_parser, run


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("tools.download_models", __doc__)
    parser.add_argument("--lock-output", metavar="FILE", help="default: the selected one, else models.lock.json")
    return run(parser, argv, pull)


if __name__ == "__main__":
    sys.exit(main())
