"""Shell commands, as the manual and `--help` give them: parsed or run by the real code."""

import gc
import re
import shlex
import signal
from importlib import import_module

from riffle.cli import parser, party
from riffle.cli.main import main


def split_commands(script):
    """The words of each command, up to any pipe."""
    commands = (shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines())
    return [words[: words.index("|")] if "|" in words else words for words in commands if words]


def parse(words):
    """Raises if the command would be refused for its arguments."""
    match words:
        case ["party", *rest] | ["riffle", "inspect", *rest]:
            party.parse(rest)
        case ["riffle", *rest]:
            parser.parse(rest)
        case ["python", "-m", module, *rest]:
            toolkit_parser(module).parse_args(rest)
        case ["sbatch", *_, "--wrap", wrapped]:
            parse(shlex.split(wrapped))
        case [setting, *rest] if re.match(r"[A-Z_]+=", setting):
            parse(rest)
        case _:
            raise AssertionError(f"no parser for {shlex.join(words)}")


def toolkit_parser(module):
    return import_module(module).main.parser()


def riffle_parsers(top=None):
    """That of `riffle`, and those of all its commands and their actions."""
    top = top or parser.build_parser(inspect=party.build_parser())
    yield top
    for action in top._subparsers._group_actions if top._subparsers else ():
        for command in action.choices.values():
            yield from riffle_parsers(command)


def run(words):
    """The exit status of `riffle` or `party`, run in this process, which `main` expects to have to itself."""
    handler, threshold = signal.getsignal(signal.SIGTERM), gc.get_threshold()
    try:
        return {"riffle": main, "party": party.main}[words[0]](words[1:])
    finally:
        signal.signal(signal.SIGTERM, handler)
        gc.set_threshold(*threshold)
