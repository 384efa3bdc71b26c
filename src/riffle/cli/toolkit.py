"""The toolkit's commands: their flags, and how they print and exit.

The modules under `compat/` and the console scripts both lead here, so a user's own `tools` cannot hide a script.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from riffle.cli.main import guarded
from riffle.cli.printing.checks import describe_salvage
from riffle.cli.printing.summary import input_notes, render
from riffle.cli.text import size
from riffle.escaping import printable
from riffle.phrases import many

_Summary = Mapping[str, Any]
_Add = Callable[..., object]

_UNUSED = {"dest": "unused", "help": "accepted, and not needed"}
_FOR_PRINTING = ("json", "debug", "verbose")

_ADDED: dict[str, dict[str, Any]] = {
    "--workers": {"type": int, "metavar": "N", "help": "worker processes; by default, what the machine allows"},
    "--memory": {"metavar": "SIZE", "help": "the rows that one worker may hold (default: 1GB)"},
    "--update": {"action": "store_true", "help": "replace or drop what other settings, or inputs that are gone, made"},
    "--device": {"default": "auto", "help": "for the transformers: auto, cpu or cuda"},
    "--dtype": {"default": "auto", "help": "for the transformers: auto, float32, float16 or bfloat16"},
    "--json": {"action": "store_true", "help": "print the summary as one JSON object"},
    "--debug": {"action": "store_true", "help": "show the traceback of an error"},
}


@dataclass(frozen=True, kw_only=True)
class Command:
    module: str
    description: str
    example: str
    function: str
    """Takes each flag that is needed as a keyword. It is imported late, so that --help is quick."""
    flags: Callable[[_Add], None]
    added: tuple[str, ...] = ()
    """Flags that the toolkit lacks."""
    shows_progress: bool = True

    def parser(self) -> argparse.ArgumentParser:
        script = os.path.basename(sys.argv[0])
        prog = script if script.startswith("pretraining-") else f"python -m {self.module}"
        parser = argparse.ArgumentParser(
            prog=prog,
            description=self.description,
            epilog=f"example:\n  {prog} {self.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.flags(parser.add_argument)
        group = parser.add_argument_group("added by riffle")
        for flag in (*self.added, "--json", "--debug"):
            group.add_argument(flag, **_ADDED[flag])
        return parser

    def __call__(self, argv: Sequence[str] | None = None) -> int:
        """Gives the exit status."""
        words, parser = list(sys.argv[1:] if argv is None else argv), self.parser()
        given = vars(parser.parse_args(words))
        keywords = {name: value for name, value in given.items() if name not in (*_FOR_PRINTING, _UNUSED["dest"])}
        keywords |= {"progress": True} if self.shows_progress else {}

        def command() -> int:
            module, _, name = self.function.rpartition(".")
            summary = getattr(import_module(module), name)(**keywords)
            if given["json"]:
                print(json.dumps(summary), flush=True)
            else:
                lines, notes = _describe(summary, verbose=given.get("verbose", False))
                for note in (*notes, *map(printable, summary.get("notes", ()))):
                    print(f"Note: {note}", file=sys.stderr)
                print(*lines, sep="\n", flush=True)
            return 0 if summary.get("ok", True) else 1

        return guarded(command, words)


def _download_flags(add: _Add) -> None:
    add("--lock-output", metavar="FILE", help="default: the selected one, else models.lock.json")


def _annotate_flags(add: _Add) -> None:
    add("--input-dir", required=True, metavar="DIR")
    add("--output-dir", required=True, metavar="DIR", help="outside the input")
    add("--glob", default="**/*.jsonl", help="the files below --input-dir, hidden ones too (default: **/*.jsonl)")
    add("--text-field", default="text", metavar="F", help="`messages` means the first one's content")
    add("--batch-size", type=int, metavar="N", **_UNUSED)
    add("--compression", choices=["none", "gzip"], **_UNUSED)
    add("--memory-efficient-attention", action="store_true", **_UNUSED)


def _classify_flags(add: _Add) -> None:
    add("input", metavar="INPUT", help="a folder of annotated Parquet files")
    add("output", metavar="OUTPUT", help="gets a folder for each category")
    add("--breaks-dir", metavar="DIR", help="holds a breaks_*.json for each of the three scores")


def _count_flags(add: _Add) -> None:
    add("base", metavar="BASE")


def _first_pass_flags(add: _Add) -> None:
    add("base", metavar="BASE", help="the piles go to BASE/_piles")
    add("input", metavar="INPUT", help="a folder of Parquet files")
    add("num_piles", metavar="M", type=int, help="pass 2 must be given the same number")
    add("--seed", type=int, default=42, help="default: 42")
    add("--batch-size", type=int, metavar="N", **_UNUSED)
    add("--buffer-mb", type=float, metavar="N", **_UNUSED)
    add("--pile-compression", choices=["zstd", "snappy", "gzip", "brotli", "lz4", "none"], **_UNUSED)


def _second_pass_flags(add: _Add) -> None:
    add("--base", required=True, help="as in pass 1")
    add("--num-piles", type=int, default=4096, metavar="M", help="as in pass 1 (default: 4096)")
    add("--lines-per-shard", type=int, default=100_000, metavar="N", help="default: 100000")
    add("--seed", type=int, default=42, help="default: 42. The seed of pass 1 is the quickest")


def _salvage_flags(add: _Add) -> None:
    add("file", metavar="FILE")
    add("--salvage-output", dest="output", metavar="NEW", help="a new file for what can be read")
    whole = "drop a damaged row group, rather than make its lost values null"
    add("--no-drop-bad-columns", dest="drop_bad_columns", action="store_false", help=whole)
    add("--batch-size", type=int, metavar="N", **_UNUSED)
    add("--verbose", action="store_true", help="name the sound columns of each row group too")


download_models = Command(
    module="tools.download_models",
    description="Download the six models, and pin their revisions in a lock file.",
    example="--lock-output models.lock.json",
    function="riffle.annotators.pull.pull",
    flags=_download_flags,
    shows_progress=False,
)
annotate_v2 = Command(
    module="annotate.annotate_v2",
    description="Add the six model columns to each JSONL file, as one Parquet file. A rerun skips finished files.",
    example="--input-dir corpus --output-dir annotated",
    function="riffle.toolkit.annotate_files.annotate_files",
    flags=_annotate_flags,
    added=("--workers", "--device", "--dtype", "--update"),
)
classify = Command(
    module="annotate.classify",
    description="Sort annotated Parquet into five quality categories, in the training schema.",
    example="annotated quality",
    function="riffle.toolkit.classify.classify",
    flags=_classify_flags,
    added=("--workers", "--update"),
)
count_docs = Command(
    module="annotate.count_docs",
    description="Count the Parquet rows under each immediate subfolder, and write BASE/document_counts.json.",
    example="quality",
    function="riffle.toolkit.count_docs.count_docs",
    flags=_count_flags,
    added=("--workers",),
)
_first_pass = partial(
    Command,
    description="Pass 1 of the shuffle: scatter Parquet rows, of any length, under BASE/_piles.",
    example="shuffle-high quality/High 16",
    function="riffle.toolkit.first_pass.first_pass",
    flags=_first_pass_flags,
    added=("--workers", "--memory", "--update"),
)
shuffle_1stpass = _first_pass(module="shuffle.shuffle_1stpass")
shuffle_1stpass_large_strings = _first_pass(module="shuffle.shuffle_1stpass_large_strings")
shuffle_2ndpass = Command(
    module="shuffle.shuffle_2ndpass",
    description="Pass 2 of the shuffle: write the piles as JSONL shards under BASE/_jsonl.",
    example="--base shuffle-high --num-piles 16",
    function="riffle.toolkit.second_pass.second_pass",
    flags=_second_pass_flags,
    added=("--workers", "--memory"),
)
salvage_parquet = Command(
    module="shuffle.salvage_parquet",
    description="Report on each row group of a Parquet file, and keep what can be read.",
    example="broken.parquet --salvage-output kept.parquet",
    function="riffle.inspect.salvage.salvage",
    flags=_salvage_flags,
    shows_progress=False,
)


def _describe(summary: _Summary, *, verbose: bool) -> tuple[list[str], list[str]]:
    if summary["stage"] == "salvage":
        return [describe_salvage(summary, verbose=verbose)], []
    if describe := _BY_STAGE.get(summary["stage"]):
        return [printable(describe(summary))], list(map(printable, input_notes(summary)))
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
