"""What a piece of compiled code does and names, wherever in its file it stands."""

import dis
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from types import CodeType
from typing import Any

from riffle.storage.identity import hash_value

_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT")
_CALLS = ("CALL", "CALL_METHOD", "CALL_FUNCTION")
_MAKERS_OF_GENERATORS = ("default_rng", "Random", "RandomState", "SystemRandom")
# These reach variables without loading them.
_REACH_LOCALS = {"super", "locals", "vars"}
REACH_GLOBALS = {"globals", "eval", "exec"}


@dataclass(frozen=True)
class CodeFacts:
    checksum: str
    names: tuple[str, ...]
    """Any of which may be an attribute that it reads from a module."""
    globals_read: tuple[str, ...]
    imports: tuple[str, ...]
    """Modules that it imports, with leading dots where relative."""
    attributes_read: dict[str, tuple[str, ...] | None]
    """For each variable, the attributes read from it. None if it is used in any other way."""
    cells_assigned: frozenset[str]
    strings: tuple[str, ...]
    unseeded: tuple[str, ...]
    """The makers of random generators that it calls with no argument."""


@functools.lru_cache(maxsize=4096)
def code_facts(code: CodeType) -> CodeFacts:
    """Of the code and of the functions, classes and comprehensions inside it."""
    codes = list(_nested(code))
    steps = [step for inner in codes for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]

    def operands(*operations: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(step.argval for step in steps if step.opname in operations))

    imports = ("." * steps[i - 2].argval + step.argval for i, step in enumerate(steps) if step.opname == "IMPORT_NAME")
    strings = tuple(value for inner in codes for value in inner.co_consts if isinstance(value, str))
    names = [*(name for inner in codes for name in inner.co_names), *filter(str.isidentifier, strings)]
    calls = pairwise(step for step in steps if step.opname not in ("PRECALL", "PUSH_NULL"))
    bare = (maker.argval for maker, call in calls if call.opname in _CALLS and not call.arg)
    return CodeFacts(
        checksum=hash_value(_spelled(code)),
        names=tuple(dict.fromkeys(names)),
        globals_read=operands("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"),
        imports=tuple(dict.fromkeys(imports)),
        attributes_read=_attributes_read(steps, code),
        cells_assigned=frozenset(operands("STORE_DEREF", "DELETE_DEREF")),
        strings=strings,
        unseeded=tuple(name for name in bare if name in _MAKERS_OF_GENERATORS and "seed" not in names),
    )


def _attributes_read(steps: list[dis.Instruction], code: CodeType) -> dict[str, tuple[str, ...] | None]:
    found: dict[str, tuple[str, ...] | None] = {}
    for step, following in pairwise(steps):
        if not any(operation in step.opname for operation in _VARIABLE_LOADS):
            continue
        # From Python 3.13 one instruction may load two variables.
        *others, name = step.argval if isinstance(step.argval, tuple) else [step.argval]
        earlier = found.get(name, ())
        is_read = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and earlier is not None
        found[name] = (*(earlier or ()), following.argval) if is_read else None
        found |= dict.fromkeys(others)
    if found.keys() & REACH_GLOBALS:
        found = dict.fromkeys(found)
    if found.keys() & (_REACH_LOCALS | REACH_GLOBALS):
        found |= dict.fromkeys([*code.co_varnames, *code.co_freevars])
    return found


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _spelled(constant: Any) -> Any:
    """Without the file's name and the line numbers."""
    if isinstance(constant, CodeType):
        code = constant
        shape = [code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags]
        names = [code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars]
        return [
            code.co_code.hex(),
            getattr(code, "co_exceptiontable", b"").hex(),
            shape,
            names,
            _spelled(code.co_consts),
        ]
    if isinstance(constant, tuple):
        return [_spelled(item) for item in constant]
    if isinstance(constant, frozenset):
        return {"set": sorted(hash_value(_spelled(item)) for item in constant)}
    return repr(constant)
