"""Check a recipe against the start of its input, before any work."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import pyarrow as pa

from riffle.engine.sql import Sql, remedy_for
from riffle.engine.steps import Step
from riffle.errors import RefusedError
from riffle.formats.bad_input import passing_over_bad_files
from riffle.formats.columns import fields
from riffle.formats.columns.schema import is_number
from riffle.formats.files.discovery import Input, InputFile
from riffle.formats.files.estimate import estimate_volume
from riffle.formats.files.pieces import Piece
from riffle.formats.reader import PieceReader, peek_all
from riffle.keys import as_names
from riffle.phrases import suggestion
from riffle.recipe.file import Recipe, blaming
from riffle.recipe.sources import adopted, source_of

_FILES_PEEKED = 16
# A field that the start of no file shows is looked for in this much of the input.
_MOST_BYTES_SEARCHED = 256 << 20
_LEAST_BYTES_OF_A_FILE = 16 << 10
# The size of packed files is only estimated.
_MOST_TOKENS_IN_A_BYTE = 2
_NUMERIC_KEYS = ("by", "weight")
_STRING = r"'((?:[^']|'')*)'"
_COMPARED_SOURCES = re.compile(
    r"""\("?source"? (?:=|!=|<>|IN|NOT IN) \(?((?:'(?:[^']|'')*'(?:, )?)+)\)""", re.IGNORECASE
)

_Shape = list[pa.Field]
"""The columns of some rows."""


class _UnknownFieldError(RefusedError):
    pass


def checked(recipe: Recipe, source: Input) -> Recipe:
    """With what its steps take from the input's footers."""
    files = {name: list(own) for name, own in groupby(source.files, source_of)}
    peeks = [
        pair for own in files.values() for pair in peek_all(own[:: -(-len(own) // _FILES_PEEKED)], skip_unreadable=True)
    ]
    steps = []
    for step in recipe.steps:
        with blaming(_place(recipe, step)):
            steps.append(step.informed(peeks))
    recipe, seen = replace(recipe, steps=tuple(steps)), [(file, peeked.schema) for file, peeked in peeks]
    try:
        _check_fields(recipe, seen)
    except _UnknownFieldError:
        _check_fields(recipe, [*seen, *_search(source.files)])
    if (mix := recipe.output.mix) and mix.tokens and not any("text" in step.adds for step in recipe.steps):
        sizes = {name: float(_MOST_TOKENS_IN_A_BYTE * estimate_volume(own).bytes) for name, own in files.items()}
        if mix.place.group.text != "source":
            sizes = dict.fromkeys(mix.shares, sum(sizes.values()))
        with blaming(f"{recipe.title}, [output]"):
            mix.passes_for_shares(sizes, "far fewer than ")
    return recipe


def _place(recipe: Recipe, step: Step) -> str:
    numbers = {own.name: number for number, own in enumerate(recipe.steps, 1)}
    return f"{recipe.title}, step {numbers[step.name]} ({step.name})"


def _search(files: Sequence[InputFile]) -> Iterator[tuple[InputFile, pa.Schema]]:
    spread = files[:: -(-len(files) * _LEAST_BYTES_OF_A_FILE // _MOST_BYTES_SEARCHED)]
    left, before = _MOST_BYTES_SEARCHED, None
    for number, file in enumerate(sorted(spread, key=lambda file: file.size)):
        end = left - left // (len(spread) - number)
        with passing_over_bad_files():
            reader = PieceReader(Piece.whole(file), glance=True)
            if reader.has_own_fields:
                yield file, reader.peek().schema
                continue
            for batch in reader.batches():
                if (own := (source_of(file), batch.rows.schema)) != before:
                    yield file, (before := own)[1]
                if reader.is_columnar or (left := left - batch.rows.nbytes) <= end:
                    break


def _check_fields(recipe: Recipe, seen: list[tuple[InputFile, pa.Schema]]) -> None:
    shapes: dict[str, _Shape] = {}
    for name, source in recipe.sources.items():
        own = [(file, schema) for file, schema in seen if source_of(file) == name and len(schema)]
        absent = [n for n in as_names(source.text_field) if not any(fields.has_field(schema, n) for _, schema in own)]
        if own and absent:
            raise _UnknownFieldError(
                f"{recipe.title}, [source.{name}]: {own[0][0].path} has no field {absent[0]!r}. The fields are "
                f"{fields.list_names(fields.names_within(own[0][1]))}. Name the text's with `text_field`."
            )
        rare = [pa.field(field, pa.null()) for field in source.rare_fields]
        for _, schema in own:
            columns = [(field, pa.nulls(0, field.type)) for field in schema]
            shape = [
                field for field, _ in adopted(columns, pa.nulls(0, pa.large_string()), source.text_field, recipe.added)
            ]
            shapes[str(shape + rare)] = [*shape, *rare, *(pa.field(n, pa.large_string()) for n in ("source", "file"))]
    current = list(shapes.values())
    for step in recipe.steps if current else ():
        _check_step(_place(recipe, step), step.needs, list(step.expressions()), current, recipe)
        current = [_after(step, shape) for shape in current]
    if current:
        _check_step(f"{recipe.title}, [output]", [], [("group", recipe.output.group)], current, recipe)


def _after(step: Step, shape: _Shape) -> _Shape:
    kept = [field for field in shape if not step.replaces_all or step.only or field.name == "file"]
    return [*(field for field in kept if field.name not in step.adds), *map(pa.field, step.adds, step.adds.values())]


def _check_step(
    place: str, needs: list[str], expressions: list[tuple[str, Sql]], shapes: list[_Shape], recipe: Recipe
) -> None:
    for name in [*needs, *(name for _, sql in expressions for name in sql.fields)]:
        places = fields.URL_FIELDS if name == "url" and name in needs else [name]
        if not any(fields.has_field(shape, own) for shape in shapes for own in places):
            present = list(dict.fromkeys(own for shape in shapes for own in fields.names_within(pa.schema(shape))))
            hint = " The step that adds it must come first." * (name in recipe.added)
            raise _UnknownFieldError(
                f"{place}: no file or earlier step gives the column {name!r}.{hint}{suggestion(name, present)} The "
                f"columns here are {fields.list_names(present)}. Mend the name; text goes in single quotes. "
                "A field that only late rows of a large source have goes in that source's `rare_fields`."
            )
    for key, sql in expressions:
        with blaming(f"{place}: `{key}` is {sql.text!r}"):
            _check_sources(sql, list(recipe.sources))
            _check_types(sql, shapes, key in _NUMERIC_KEYS)


def _check_sources(sql: Sql, sources: list[str]) -> None:
    """A slip in a source's name would switch the step off, or drop every row."""
    for compared in _COMPARED_SOURCES.findall(sql.code):
        names = (name.replace("''", "'") for name in re.findall(_STRING, compared))
        if unknown := [name for name in names if name not in sources]:
            raise RefusedError(
                f"there is no source {unknown[0]!r}, only {fields.list_names(sources)}. An input's own field of that "
                "name is `input_source`."
            )


def _check_types(sql: Sql, shapes: list[_Shape], is_numeric: bool) -> None:
    """It must suit some of the rows that have its fields. Another source may be left out by `only`."""
    typed = [
        {n: kind for n in sql.fields if (kind := fields.type_of(shape, n)) not in (None, pa.null())} for shape in shapes
    ]
    problem = None
    for types in {str(own): own for own in typed if len(own) == max(map(len, typed))}.values():
        try:
            kind = sql.result_type(types)
            if is_numeric and not (
                is_number(kind) or pa.types.is_null(kind) or pa.types.is_timestamp(kind) or pa.types.is_date(kind)
            ):
                raise RefusedError(f"it gives {kind}, not a number")
            return
        except RefusedError as error:
            problem = problem or error
    raise RefusedError(f"{problem}. {remedy_for(str(problem))}.")
