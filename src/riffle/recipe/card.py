"""`README.md`: a dataset card with the recipe and the counts, by which `datasets` opens the output."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from riffle.engine.sql import quoted_name
from riffle.errors import RefusedError
from riffle.formats.columns.schema import contains_json, is_json, is_list
from riffle.formats.streams.compression import SUFFIXES
from riffle.keys import toml_key, toml_pair
from riffle.recipe.file import Recipe
from riffle.recipe.schemas import ColumnType
from riffle.recipe.shards import DATA, HOLDOUT
from riffle.storage.atomic import replace_file
from riffle.storage.folders import status_of
from riffle.storage.identity import hash_value
from riffle.storage.places import Place, place

_SEAL = "<!-- Written by riffle: {} -->\n"
_PATHS = ("path", "model", "profile", "thresholds", "depends", "domains", "against", "tokenizer")


def is_users(card: Place) -> bool:
    """Whether a file of that name is there that riffle did not write, or that was edited since."""
    if not status_of(card):
        return False
    text = card.read_text(encoding="utf-8", errors="replace")
    return _sealed(text[: -len(_sealed(""))]) != text


def require_room_for_card(card: Place) -> None:
    if is_users(card):
        raise RefusedError(f"{card} is not as riffle wrote it, and this build would replace it. Move it first.")


def write_card(card: Place, recipe: Recipe, counts: Mapping[str, Any], columns: Mapping[str, ColumnType]) -> None:
    import yaml

    output = recipe.output
    suffix = ".parquet" if output.format == "parquet" else f".jsonl{SUFFIXES[output.compression]}"
    splits = {"train": (DATA, counts["rows_out"]), "validation": (HOLDOUT, counts["rows_held_out"])}
    files = [
        {"split": n, "path": f"{f}/{'*/' * output.apart}part-*{suffix}"} for n, (f, rows) in splits.items() if rows
    ]
    header: dict[str, Any] = {"configs": [{"config_name": "default", "data_files": files}]}
    if output.format == "jsonl":  # The first rows of a shard need not show every type.
        header["dataset_info"] = {"features": [{"name": name, **_column_feature(own)} for name, own in columns.items()]}
    toml = "\n".join(_toml(recipe.tables))
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", toml)))
    lines = [
        f"---\n{yaml.safe_dump(header, sort_keys=False, allow_unicode=True)}---\n\n# A corpus built with riffle\n",
        *(
            [f"It was built on a sample of {100 * counts['forecast']['share']:.3g}% of its sources.\n"]
            if "forecast" in counts
            else ()
        ),
        *_counts(counts),
        f"## Recipe\n\n{fence}toml\n{toml}{fence}\n\n",
    ]
    text = _sealed("\n".join(lines)).encode(errors="replace")
    if not is_users(card) and not (card.exists() and card.read_bytes() == text):
        replace_file(card, text)


def _sealed(text: str) -> str:
    return text + _SEAL.format(hash_value(text))


def _counts(counts: Mapping[str, Any]) -> Iterator[str]:
    tokens = f", {counts['tokens']:,} tokens" if "tokens" in counts else ""
    held = f" {counts['rows_held_out']:,} more are held out, in `{HOLDOUT}/`." * bool(counts["rows_held_out"])
    rejected = f" {counts['rows_rejected']:,} bad records were skipped." * bool(counts["rows_rejected"])
    read = f"from {counts['rows_in']:,} that were read"
    yield f"{counts['rows_out']:,} shuffled rows{tokens}, in `{DATA}/`, {read}.{held}{rejected}\n"
    steps = [
        [name, own["rows_in"], own["rows_in"] - own["rows_out"], own["rows_out"]]
        for name, own in counts["steps"].items()
    ]
    yield from _table(["Step", "Rows in", "Dropped", "Rows out"], steps)
    has_tokens = any("tokens" in own for own in counts["groups"].values())
    keys = {"rows_out": "Rows", **({"tokens": "Tokens"} if has_tokens else {})}
    yield from _table(
        ["Group", *keys.values()], [[name, *map(own.get, keys)] for name, own in counts["groups"].items()]
    )


def _table(titles: list[str], rows: list[list[Any]]) -> Iterator[str]:
    if rows:
        cells = [[f"{cell:,}" if isinstance(cell, int) else _escaped(cell) for cell in row] for row in rows]
        yield "".join(f"| {' | '.join(row)} |\n" for row in (titles, ["---", *["---:"] * (len(titles) - 1)], *cells))


def _escaped(text: str) -> str:
    return re.sub(r"[^\w .,-]|^_|_$", lambda found: f"&#{ord(found[0])};", text)


def _column_feature(column: ColumnType) -> dict[str, Any]:
    """One `json` makes `datasets` round all fractions of a file, so a flat object gets nulls instead, as a row does."""
    kind = column.seen.type
    is_flat = not contains_json(column.seen) and not _holds(
        kind, lambda own: is_list(own) and pa.types.is_struct(own.value_type)
    )
    is_open = _holds(kind, lambda own: pa.types.is_map(own) or isinstance(own, pa.JsonType))
    return {"dtype": "json"} if is_open or (is_json(column.stored) and not is_flat) else _feature(kind)


def _holds(kind: pa.DataType, test: Callable[[pa.DataType], bool]) -> bool:
    return test(kind) or any(_holds(kind.field(index).type, test) for index in range(kind.num_fields))


def _feature(kind: pa.DataType) -> dict[str, Any]:
    if pa.types.is_struct(kind):
        return {"struct": [{"name": field.name, **_feature(field.type)} for field in kind]}
    return {"list": _feature(kind.value_type)} if is_list(kind) else {"dtype": _in_json(kind)[0]}


def sql_type(kind: pa.DataType) -> str:
    """As DuckDB is to read it from JSON. Into text it reads a string as itself, and any other value as JSON."""
    # Its structs have no room for a key that is empty, or differs from another only in case.
    if pa.types.is_struct(kind) and len({name.lower() for name in kind.names if name}) == kind.num_fields:
        members = (f"{quoted_name(field.name)} {sql_type(field.type)}" for field in kind)
        return f"STRUCT({', '.join(members)})"
    return f"{sql_type(kind.value_type)}[]" if is_list(kind) else _in_json(kind)[1]


def _in_json(kind: pa.DataType) -> tuple[str, str]:
    """Its names in `datasets` and in DuckDB."""
    if pa.types.is_integer(kind):
        return ("uint64", "UBIGINT") if kind == pa.uint64() else ("int64", "BIGINT")
    if pa.types.is_floating(kind):
        return "float64", "DOUBLE"
    return ("bool", "BOOLEAN") if pa.types.is_boolean(kind) else ("string", "VARCHAR")


def _toml(tables: dict[str, Any]) -> Iterator[str]:
    named = [(f"[source.{toml_key(name)}]", table) for name, table in tables["source"].items()]
    for title, table in (*named, *(("[[step]]", own) for own in tables["step"]), ("[output]", tables["output"])):
        shown = {key: _without_folders(own) if key in _PATHS else own for key, own in table.items() if own is not None}
        if shown:
            yield "".join(f"{line}\n" for line in (title, *map(toml_pair, shown, shown.values())))


def _without_folders(value: Any) -> Any:
    """A card is published, so it names no folder of the machine that built it."""
    if isinstance(value, Mapping):
        return {key: _without_folders(item) if key == "path" else item for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_folders, value))
    if isinstance(value, str | os.PathLike) and place(value).is_absolute() and not _is_on_the_hub(value):
        return f".../{place(value).name}"
    return value


def _is_on_the_hub(path: str | os.PathLike[str]) -> bool:
    """Such an address tells readers where the data came from, and nothing about the user's machines."""
    return os.fspath(path).startswith("hf:/")
