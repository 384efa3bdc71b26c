"""What the commands under `compat/` share: their common flags, and how they print and exit."""

import argparse
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from riffle.cli.main import guarded
from riffle.cli.render import render
from riffle.cli.render_salvage import describe_salvage
from riffle.cli.text import many, printable, size

_Summary = Mapping[str, Any]

UNUSED = "accepted, and not needed"

_ADDED = {
    "--workers": {"type": int, "metavar": "N", "help": "worker processes; by default, what the machine allows"},
    "--memory": {"metavar": "SIZE", "help": "the rows that one worker may hold (default: 1GB)"},
    "--update": {"action": "store_true", "help": "drop the rows of input files that are gone"},
    "--device": {"default": "auto", "help": "for the transformers: auto, cpu or cuda"},
    "--dtype": {"default": "auto", "help": "for the transformers: auto, float32 or bfloat16"},
    "--json": {"action": "store_true", "help": "print the summary as one JSON object"},
    "--debug": {"action": "store_true", "help": "show the traceback of an error"},
}


def make_parser(module: str, description: str | None, *added: str) -> argparse.ArgumentParser:
    """`added` names flags that the toolkit lacks."""
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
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
    stage = summary["stage"]
    if stage == "salvage":
        return [describe_salvage(summary)], []
    if stage == "shuffle_2ndpass":
        return render({**summary, "stage": "shuffle"})
    if stage not in ("annotate_v2", "shuffle_1stpass"):
        return render(summary)
    rows, files, seconds = many(summary["rows_out"], "row"), summary["files_out"], f"{summary['seconds']:.1f} s"
    if stage == "annotate_v2":
        line = (
            f"Annotated {rows} into {many(files, 'file')} under {summary['output']} in {seconds}, "
            f"and skipped {many(summary['files_skipped'], 'finished file')}."
        )
    else:
        line = (
            f"Scattered {rows} into {summary['output']} ({size(summary['bytes_out'])}) in {seconds}. Pass 2 can start."
        )
    # The notes are those of any stage.
    return [printable(line)], render({"bytes_out": 0, **summary, "stage": "shuffle"})[1]
