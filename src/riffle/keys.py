"""Settings as dataclasses. One field is a function's keyword, a command's flag and a recipe's key.

`riffle --help` imports this, so it loads no library.
"""

import dataclasses
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, get_origin, get_type_hints

from riffle.errors import RefusedError
from riffle.phrases import suggestion

_Keys = TypeVar("_Keys")

Names = str | tuple[str, ...]
TokenFormat = Literal["megatron", "datatrove"]


def flag(default: Any, metavar: str | None, meaning: str) -> Any:
    return dataclasses.field(default=default, metadata={"metavar": metavar, "meaning": meaning})


def found(default: Any = None) -> Any:
    """A field that is no key: riffle fills it in, with a model's files for one."""
    return dataclasses.field(default=default, metadata={"is_found": True})


def keys_of(kind: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(kind) if "is_found" not in field.metadata]


def as_names(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


@dataclass(frozen=True, kw_only=True)
class Sharding:
    seed: int = flag(42, "N", "decides the order")
    lines_per_shard: int = flag(100_000, "N", "rows in each shard but the last")
    compression: Literal["none", "gzip", "zstd"] = flag("none", None, "of the shards")
    holdout: float | None = flag(None, "SHARE", "set a share of the texts, such as 0.01, aside in OUTPUT/_holdout")


@dataclass(frozen=True, kw_only=True)
class DocumentEnds:
    bos: bool = flag(True, None, "leave out the token that the tokenizer puts before each document")
    eos: str | None = flag(None, "TOKEN", "ends each document in token files (default: the tokenizer's own)")


@dataclass(frozen=True, kw_only=True)
class TextField:
    text_field: str = flag("text", "FIELD", "where the text is; a.b reaches into an object")


@dataclass(frozen=True, kw_only=True)
class Comparing:
    normalize: bool = flag(False, None, "ignore case and white space when finding repeats")
    near: bool = flag(False, None, "drop near copies too, by MinHash")
    threshold: float | None = flag(None, "SHARE", "with --near: the Jaccard similarity of a copy (default: 0.75)")


@dataclass(frozen=True, kw_only=True)
class Hardware:
    device: Literal["auto", "cpu", "cuda"] = flag("auto", None, "for transformers; auto takes the GPUs, if any")
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = flag(
        "auto", None, "for transformers; auto is float32 on a CPU and float16 on a GPU"
    )


def read_toml(path: Path, what: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise RefusedError(
            f"Cannot read the {what} {path} ({error.strerror}). Give the path of a TOML file."
        ) from error
    except ValueError as error:
        raise RefusedError(f"Cannot read the {what} {path}: {error}. It must be TOML, in UTF-8.") from error


def plain_keys(table: Any, where: str) -> dict[str, Any]:
    """As people type them: in any case, and with dashes."""
    if not isinstance(table, Mapping):
        raise RefusedError(f"{where} must be a table of keys, not {table!r}.")
    plain = {str(key).strip().lower().replace("-", "_"): value for key, value in table.items()}
    if len(plain) < len(table):
        raise RefusedError(f"{where} has one key twice, in two spellings. Remove one.")
    return plain


def from_table(kind: type[_Keys], table: Any, where: str) -> _Keys:
    """A type that is not JSON's own reads itself, by its class method `parse`."""
    import msgspec

    given, hints, values = plain_keys(table, where), get_type_hints(kind), {}
    fields = {field.name: field for field in keys_of(kind)}
    listed = f"It takes {', '.join(fields)}."
    for name, value in given.items():
        if name not in fields:
            raise RefusedError(f"{where}: unknown key {name!r}.{suggestion(name, list(fields))} {listed}")
        try:
            is_one_of_many = get_origin(hints[name]) is tuple and isinstance(value, str | os.PathLike | Mapping)
            values[name] = msgspec.convert(
                _as_json([value] if is_one_of_many else value),
                hints[name],
                strict=False,
                dec_hook=lambda own, raw: own.parse(raw),
            )
        except (msgspec.ValidationError, RefusedError) as error:
            problem = str(error).rstrip(".")
            raise RefusedError(f"{where}: `{name}` cannot be {_short(value)}: {problem}.") from error
    if absent := [n for n, f in fields.items() if n not in values and f.default is f.default_factory is MISSING]:
        raise RefusedError(f"{where}: the key `{absent[0]}` is missing. {listed}")
    return kind(**values)


def _as_json(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _short(value: Any) -> str:
    return text if len(text := repr(value)) <= 200 else f"{text[:200]}..."


def toml_pair(key: str, value: Any) -> str:
    return f"{toml_key(key)} = {_toml_value(value)}"


def toml_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml_value(name)


def _toml_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(toml_pair(str(key), item) for key, item in value.items())} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml_value, value))}]"
    # JSON's strings are TOML's, but for this one character.
    return json.dumps(_as_json(value), ensure_ascii=False).replace("\x7f", "\\u007f")
