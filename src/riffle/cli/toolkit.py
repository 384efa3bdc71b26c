"""What the commands under `compat/` share: their common flags, and how they print and exit."""

import argparse
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from riffle.cli.main import guarded
from riffle.cli.render import render
from riffle.cli.render_salvage import describe_salvage
from riffle.cli.text import many, printable, size

_Summary = Mapping[str, Any]

UNUSED = "accepted, and not needed"

_ADDED: dict[str, dict[str, Any]] = {
    "--workers": {"type": int, "metavar": "N", "help": "worker processes; by default, what the machine allows"},
    "--memory": {"metavar": "SIZE", "help": "the rows that one worker may hold (default: 1GB)"},
    "--update": {"action": "store_true", "help": "drop the rows of input files that are gone"},
    "--device": {"default": "auto", "help": "for the transformers: auto, cpu or cuda"},
    "--dtype": {"default": "auto", "help": "for the transformers: auto, float32 or bfloat16"},
    "--json": {"action": "store_true", "help": "print the summary as one JSON object"},
    "--debug": {"action": "store_true", "help": "show the traceback of an error"},
}

_EXAMPLES = {
    "tools.download_models": "--lock-output models.lock.json",
    "annotate.annotate_v2": "--input-dir corpus --output-dir annotated",
    "annotate.classify": "annotated quality",
    "annotate.count_docs": "quality",
    "shuffle.shuffle_1stpass": "shuffle-high quality/High 16",
    "shuffle.shuffle_1stpass_large_strings": "shuffle-high quality/High 16",
    "shuffle.shuffle_2ndpass": "--base shuffle-high --num-piles 16",
    "shuffle.salvage_parquet": "broken.parquet --salvage-output kept.parquet",
}


def make_parser(module: str, description: str | None, *added: str) -> argparse.ArgumentParser:
    """`added` names flags that the toolkit lacks."""
    parser = argparse.ArgumentParser(
        prog=f"python -m {module}",
        description=description,
        epilog=f"example:\n  python -m {module} {_EXAMPLES[module]}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    group = parser.add_argument_group("added by riffle")
    for flag in (*added, "--json", "--debug"):
        group.add_argument(flag, **_ADDED[flag])
    return parser


def first_pass_parser(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = make_parser(module, description, "--workers", "--memory", "--update")
    parser.add_argument("base", metavar="BASE", help="the piles go to BASE/_piles")
    parser.add_argument("input", metavar="INPUT", help="a folder of Parquet files")
    parser.add_argument("num_piles", metavar="M", type=int, help="pass 2 must be given the same number")
    parser.add_argument("--seed", type=int, default=42, help="default: 42")
    parser.add_argument("--batch-size", type=int, metavar="N", help=UNUSED)
    parser.add_argument("--buffer-mb", type=float, metavar="N", help=UNUSED)
    parser.add_argument("--pile-compression", choices=["zstd", "snappy", "gzip", "brotli", "lz4", "none"], help=UNUSED)
    return parser


def run(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, call: Callable[..., _Summary], **fixed: Any
) -> int:
    """Call it with each flag that is needed as a keyword, print its summary, and give the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    given = vars(parser.parse_args(words))
    unused = {"json", "debug", *(action.dest for action in parser._actions if action.help == UNUSED)}

    def command() -> int:
        summary = call(**{name: value for name, value in given.items() if name not in unused}, **fixed)
        if given["json"]:
            print(json.dumps(summary), flush=True)
        else:
            lines, notes = _describe(summary)
            for note in (*notes, *map(printable, summary.get("notes", ()))):
                print(f"Note: {note}", file=sys.stderr)
            print(*lines, sep="\n", flush=True)
        return 0 if summary.get("ok", True) else 1

    return guarded(command, words)


def _describe(summary: _Summary) -> tuple[list[str], list[str]]:
    if summary["stage"] == "salvage":
        return [describe_salvage(summary)], []
    if describe := _BY_STAGE.get(summary["stage"]):
        # The notes, of repairs and of files passed over, are those of any stage.
        _, notes = render({"bytes_out": 0, **summary, "stage": "shuffle"})
        return [printable(describe(summary))], notes
    return render(summary)


def _annotated(summary: _Summary) -> str:
    skipped = many(summary["files_skipped"], "finished file")
    return f"{_made('Annotated', summary, 'file')}, and skipped {skipped}."


def _made(verb: str, summary: _Summary, noun: str) -> str:
    return (
        f"{verb} {many(summary['rows_out'], 'row')} into {many(summary['files_out'], noun)} under "
        f"{summary['output']} in {summary['seconds']:.1f} s"
    )


def _pass(verb: str, noun: str, summary: _Summary) -> str:
    units = f"{many(summary['units_run'], 'unit')} run, {summary['units_reused']:,} reused"
    return f"{_made(verb, summary, noun)} ({size(summary['bytes_out'])}; {units})."


_BY_STAGE: dict[str, Callable[[_Summary], str]] = {
    "annotate_v2": _annotated,
    "shuffle_1stpass": partial(_pass, "Scattered", "file"),
    "shuffle_2ndpass": partial(_pass, "Shuffled", "shard"),
}
