"""The command line's arguments. An option that is not given is left to the function's default."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from riffle._version import __version__
from riffle.errors import RefusedError

_INPUT = "a file, a folder (searched recursively) or a quoted glob, of JSONL, Parquet or CSV"
_TOKEN_FORMATS = ("megatron", "datatrove")
_PROFILES = "lite|fast|full|FILE.toml"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a later option shares it.
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise RefusedError(f"{message}. See `{self.prog} --help`.")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="riffle",
        description="Take a text corpus from raw files to the first training step.",
        epilog="example:\n  riffle run corpus/ out/\n\nAfter any interruption, the same command resumes.",
    )
    parser.add_argument("--version", action="version", version=f"riffle {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")

    def command(name: str, summary: str, example: str, *groups: Callable[[argparse.ArgumentParser], None]) -> None:
        own = _add_command(commands, name, summary, f"riffle {name} {example}")
        own.add_argument("input", metavar="INPUT", help=_INPUT)
        for add in (*groups, _printing):
            add(own)

    command(
        "run",
        "annotate, bucket by quality, and shuffle each category",
        "corpus/ out/ --tokenizer openai-community/gpt2",
        *(_output, _extra_steps, _annotating, _bucketing, _shuffling, _running),
    )
    command(
        "dedup",
        "drop documents whose text came earlier",
        "corpus/ deduped/ --normalize",
        *(_output, _text_field, _normalize, _running),
    )
    command(
        "annotate",
        "add quality scores and counts to each document",
        "corpus/ annotated/ --profile fast",
        *(_output, _annotating, _running),
    )
    command(
        "calibrate",
        "take quality thresholds from an annotated corpus",
        "annotated/ thresholds.json --weight word_count",
        *(_calibrating, _running),
    )
    command(
        "bucket",
        "sort annotated documents into five quality categories",
        "annotated/ quality/ --thresholds thresholds.json",
        *(_output, _bucketing, _running),
    )
    command(
        "shuffle",
        "shuffle rows exactly into JSONL shards",
        "quality/ shards/ --repeat High=3,Low=0 --holdout 0.001 --compression zstd",
        *(_output, _shuffling, _text_field, _running),
    )
    command(
        "tokenize",
        "write token files for Megatron or datatrove",
        "shards/ tokens/ --tokenizer openai-community/gpt2",
        *(_output, _tokenizing, _text_field, _running),
    )
    command("count", "count the rows in each immediate subfolder", "quality/", _reading, _workers)
    command("report", "describe a corpus on one HTML page", "out/ report.html", _reporting, _reading, _workers)
    own = _add_command(
        commands, "salvage", "recover what can be read of a Parquet file", "riffle salvage a.parquet b.parquet"
    )
    for add in (_salvaging, _printing):
        add(own)
    commands.add_parser("inspect", help="show records of any file or folder; the same as `party`")
    for name, summary, groups in (
        ("status", "show what is done, running, failed and missing", ()),
        ("verify", "read an output again, and flag damaged files for the next run", (_workers,)),
    ):
        own = _add_command(commands, name, summary, f"riffle {name} out/")
        own.add_argument("output", metavar="OUTPUT", help="the output folder of a stage or of `riffle run`")
        for add in (*groups, _printing):
            add(own)
    _models(commands.add_parser("models", help="download and pin models", epilog="example:\n  riffle models pull"))
    _cache(
        commands.add_parser(
            "cache", help="look after the cache of lazy datasets", epilog="example:\n  riffle cache why"
        )
    )
    return parser


def _models(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", title="actions", required=True)

    def action(name: str, function: str, summary: str) -> argparse.ArgumentParser:
        own = _add_command(actions, name, summary, f"riffle models {name} --profile fast")
        own.set_defaults(function=function)
        own.add_argument("--profile", metavar=_PROFILES, help="whose models (default: full)")
        own.add_argument("--tokenizer", metavar="NAME", help="this tokenizer too")
        _printing(own)
        return own

    add = action("pull", "pull", "download a profile's models, and pin their revisions in a lock file").add_argument
    add("--lock-output", metavar="FILE", help="default: PRETRAINING_MODEL_MANIFEST, else models.lock.json")
    add("--update", action="store_true", help="move pinned models to their latest revisions")
    action("list", "list_models", "show which of a profile's models are pinned and on disk")


def _cache(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", title="actions", required=True)

    def action(name: str, function: str, summary: str, example: str, keys: str | None) -> argparse.ArgumentParser:
        own = _add_command(actions, name, summary, f"riffle cache {name} {example}")
        own.set_defaults(function=function)
        if keys:
            own.add_argument("keys", nargs="*", metavar="KEY", help=keys)
        own.add_argument("--cache-dir", metavar="FOLDER", help="default: RIFFLE_CACHE, else the user's cache folder")
        _printing(own)
        return own

    action("list", "list_entries", "show the entries, the last used first", "--json", None)
    compared = "the entry (default: the last used), and the one to compare it with (default: the most alike)"
    action("why", "why", "name what kept an entry from hitting an earlier one", "", compared)
    action("compact", "compact", "merge each map's logs into one file", "", "the entries (default: all)")
    add = action("prune", "prune", "delete entries", "--older-than 7", "the entries to delete").add_argument
    add("--older-than", type=float, metavar="DAYS", help="those unused for this long (default, without keys: 30)")
    add("--all", action="store_true", help="all of them")
    add("--dry-run", action="store_true", help="show them, but delete nothing")


def _add_command(commands: Any, name: str, summary: str, example: str) -> argparse.ArgumentParser:
    return commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=f"example:\n  {example}",
        argument_default=argparse.SUPPRESS,
    )


def _output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", metavar="OUTPUT", help="the folder to write, outside INPUT")


def _text_field(parser: argparse._ActionsContainer) -> None:
    where = "where the text is; a.b reaches into an object (default: text)"
    parser.add_argument("--text-field", metavar="FIELD", help=where)


def _normalize(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--normalize", action="store_true", help="ignore case and white space when comparing texts")


def _eos(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--eos", metavar="TOKEN", help="ends each document (default: the tokenizer's own)")


def _extra_steps(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("more steps")
    group.add_argument("--dedup", action="store_true", help="first drop documents whose text came earlier")
    _normalize(group)
    group.add_argument("--calibrate", action="store_true", help="take the thresholds from this corpus")
    group.add_argument("--weight", metavar="rows|COLUMN", help="what each bucket gets 5%% of (default: rows)")
    group.add_argument("--tokenize", choices=_TOKEN_FORMATS, help="write the shards as token files, with --tokenizer")
    _eos(group)


def _tokenizing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokenizer", metavar="NAME", required=True, help="a Hub id, a folder or a tokenizer.json")
    parser.add_argument("--format", choices=_TOKEN_FORMATS, help="of the files (default: megatron)")
    _eos(parser)


def _annotating(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("annotating")
    add = group.add_argument
    add("--profile", metavar=_PROFILES, help="the annotators to run (default: lite, with no download)")
    add("--tokenizer", metavar="NAME", help="also count tokens, with this Hub id, folder or tokenizer.json")
    _text_field(group)
    add("--flatten", action="store_true", help="turn objects into columns such as meta.url, one level deep")
    add("--device", choices=["auto", "cpu", "cuda"], help="for transformers (default: auto, the GPUs if there are any)")
    add("--dtype", choices=["auto", "float32", "bfloat16"], help="for transformers (default: auto, the faster one)")


def _calibrating(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the JSON file to write, for --thresholds")
    add = parser.add_argument_group("calibrating").add_argument
    add("--weight", metavar="rows|COLUMN", help="what each bucket gets 5%% of (default: rows)")
    add("--scores", metavar="A,B,...", help="the columns to calibrate (default: the quality scores)")


def _reporting(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="the HTML file to write")
    _text_field(parser)
    add("--thresholds", metavar="FILE", help="cuts to try in place of the stored ones")


def _salvaging(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="the Parquet file, which is only read")
    add("output", metavar="OUTPUT", nargs="?", help="a new file for what can be read (default: only diagnose)")
    dropping = "drop a row group with an unreadable column, rather than write nulls"
    add("--no-drop-bad-columns", dest="drop_bad_columns", action="store_false", help=dropping)


def _bucketing(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("bucketing").add_argument
    add("--thresholds", metavar="FILE", help="cuts from `riffle calibrate` (default: each score's own)")
    add("--columns", metavar="all|training|A,B,...", help="the columns to keep (default: all)")


def _shuffling(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("shuffling").add_argument
    add("--seed", type=int, metavar="N", help="decides the order (default: 42)")
    add("--lines-per-shard", type=int, metavar="N", help="rows in each shard but the last (default: 100000)")
    add("--compression", choices=["none", "gzip", "zstd"], help="of the shards (default: none)")
    add("--repeat", metavar="NAME=TIMES,...", help="blend subfolders or categories, as in High=3,Medium=0.5,Low=0")
    add("--holdout", type=float, metavar="SHARE", help="set this share of the texts aside in OUTPUT/_holdout")


def _workers(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--workers", type=int, metavar="N", help="processes (default: what CPUs and memory allow)")


def _reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading").add_argument
    add("--on-error", choices=["fail", "skip"], help="skip sets bad records aside in OUTPUT/_rejected (default: fail)")
    add("--include", action="append", metavar="GLOB", help="read only the files or folders named so; may be repeated")
    add("--exclude", action="append", metavar="GLOB", help="leave out the files or folders named so; may be repeated")
    add("--encoding", metavar="NAME", help="the code page of CSV files that are not UTF-8 (default: cp1252)")
    add("--max-record", metavar="SIZE", help="the largest record to accept (default: 256MB)")


def _running(parser: argparse.ArgumentParser) -> None:
    _reading(parser)
    group = parser.add_argument_group("running")
    _workers(group)
    group.add_argument("--memory", metavar="SIZE", help="the data that one worker may hold (default: 1GB)")
    group.add_argument("--executor", choices=["local", "slurm", "ray"], help="where the work runs (default: local)")
    group.add_argument(
        "--scratch", metavar="FOLDER", help="for temporary files, seen by all nodes (default: in OUTPUT)"
    )
    group.add_argument("--update", action="store_true", help="accept changed settings or inputs; redo what they affect")
    group.add_argument("--dry-run", action="store_true", help="check everything and show the work, but do none")
    add = parser.add_argument_group("with --executor slurm").add_argument
    add("--tasks", type=int, metavar="N", help="tasks in each job array, each with --workers CPUs (default: 8)")
    add("--partition", metavar="NAME")
    add("--time", metavar="LIMIT", help="of each task, as sbatch takes it")
    add("--gpus", type=int, metavar="N", help="for each task that runs transformers")
    add("--account", metavar="NAME")
    add("--sbatch", action="append", metavar="OPTIONS", help="others for sbatch, as in --sbatch='--qos=high --mem=8G'")
    add("--detach", action="store_true", help="return once the jobs are submitted; see `riffle status`")


def _printing(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("printing").add_argument
    add("--json", action="store_true", help="print the summary, or the error, as one JSON object")
    add("--debug", action="store_true", help="show the traceback of an error")
