"""The `riffle` command."""

import atexit
import gc
import io
import json
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module

import riffle
from riffle.cli.parser import build_parser, parse
from riffle.cli.printing.summary import render
from riffle.errors import RefusedError, RiffleError
from riffle.escaping import printable

_FAILED, _REFUSED = 1, 2
_WITHOUT_PROGRESS = ("init", "status", "salvage", "sql", "diff")
_WITHOUT_UNITS = (*_WITHOUT_PROGRESS, "train", "calibrate", "count", "report", "verify", "cache")
_MODULE_OF_ACTIONS = {"cache": "riffle.dataset.cache.upkeep", "models": "riffle.annotators.pull"}


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which stops a run as Ctrl-C does."""


class _WithoutPandas:
    """Arrow imports pandas, where it is installed, only to check that no value is one of its types."""

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def _terminate(*_: object) -> None:
    raise _Terminated


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["inspect"]:
        return import_module("riffle.cli.party").main(words[1:], prog="riffle inspect")
    return guarded(lambda: _run(words), words, resumes=next(iter(words), None) not in _WITHOUT_UNITS)


def guarded(command: Callable[[], int], words: list[str], *, resumes: bool = True) -> int:
    """Run it, and turn each way of failing into a message and an exit status."""
    signal.signal(signal.SIGTERM, _terminate)
    # Libraries make many lasting objects. Searching them for garbage, on import and at exit, costs half a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {printable(str(message))}\n"
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.encoding.lower().startswith("utf"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return command()
    except BrokenPipeError:  # As in `riffle count . | head -1`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt as stop:
        status = 128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT)
        return _fail(words, "Stopped." + " Finished work is kept; run the same command to resume." * resumes, status)
    except (RiffleError, OSError) as error:
        return _fail(words, str(error), _REFUSED if isinstance(error, RefusedError) else _FAILED)
    except Exception as error:
        return _fail(words, f"Unexpected {type(error).__name__}: {error}. Pass --debug for the traceback.", _FAILED)


def _run(words: list[str]) -> int:
    options = parse(words)
    command, as_json = options.pop("command"), options.pop("json", False)
    options.pop("debug", None)
    if shell := options.pop("completion", None):
        print(import_module("riffle.cli.completion").completion_script(shell))
        return 0
    if command is None:
        build_parser().print_help(sys.stderr)
        return _REFUSED
    # Ray prints its news from a thread, at any time. Only the summary may reach stdout.
    stdout = sys.stdout
    if options.get("executor") == "ray":
        sys.stdout = sys.stderr
    if command in _MODULE_OF_ACTIONS:
        summary = getattr(import_module(_MODULE_OF_ACTIONS[command]), options.pop("function"))(**options)
    else:
        options |= {} if command in _WITHOUT_PROGRESS else {"progress": True}
        with _WithoutPandas():  # Arrow looks for it once.
            import_module("pyarrow").array([None])
        if command == "sql":
            import_module("riffle.cli.printing.sql").print_result(as_json=as_json, **options)
            return 0
        summary = getattr(riffle, command)(**options)
    if as_json:
        print(json.dumps(summary), file=stdout)
    else:
        lines, notes = render(summary)
        print(*(f"Note: {note}" for note in notes), sep="\n", end="\n" if notes else "", file=sys.stderr)
        print(*lines, sep="\n", file=stdout)
    stdout.flush()
    return 0 if summary.get("complete", True) and summary.get("ok", True) else _FAILED


def _fail(words: list[str], message: str, status: int) -> int:
    if "--debug" in words:
        import traceback

        traceback.print_exc()
    print("riffle:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    if "--json" in words:
        print(json.dumps({"error": message, "exit_status": status}), file=sys.__stdout__)
    return status
