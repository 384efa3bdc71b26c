"""Take a schema apart into columns that can be lost one by one, and put their values together again."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc


@dataclass(frozen=True)
class StoredColumn:
    """A field that is no struct. Arrow reads it within structs that have no other field."""

    name: str
    leaves: range
    """Its columns in the Parquet file. A list of structs has several."""
    type: pa.DataType
    """With the structs around it."""


def columns_of(fields: Sequence[pa.Field], leaf: int = 0) -> Iterator[StoredColumn]:
    for field, at in _with_leaves(fields, leaf):
        if not pa.types.is_struct(field.type):
            yield StoredColumn(field.name, range(at, at + _count_leaves(field.type)), field.type)
            continue
        for child, child_at in _with_leaves(field.type, at):
            for inner in columns_of([child], child_at):
                yield StoredColumn(f"{field.name}.{inner.name}", inner.leaves, pa.struct([child.with_type(inner.type)]))


def allowing_nulls(fields: Sequence[pa.Field], damaged: Collection[int], leaf: int = 0) -> list[pa.Field]:
    """The fields, of which those that hold a damaged leaf are nullable."""
    changed = []
    for field, at in _with_leaves(fields, leaf):
        if pa.types.is_struct(field.type):
            field = field.with_type(pa.struct(allowing_nulls(field.type, damaged, at)))
        is_damaged = any(index in damaged for index in range(at, at + _count_leaves(field.type)))
        changed.append(field.with_nullable(field.nullable or is_damaged))
    return changed


def assemble(fields: Sequence[pa.Field], columns: Sequence[pa.Array]) -> list[pa.Array]:
    """An array for each field, from one for each of its columns."""
    arrays, at = [], 0
    for field in fields:
        own = columns[at : (at := at + _count_columns(field.type))]
        if pa.types.is_struct(field.type):
            # A lost value is null at every level, so the others show whether the struct was.
            nulls = reduce(pc.and_, (column.is_null() for column in own))
            children = assemble(field.type, [column.field(0) for column in own])
            own = [pa.StructArray.from_arrays(children, fields=list(field.type), mask=nulls)]
        arrays.append(own[0])
    return arrays


def _with_leaves(fields: Sequence[pa.Field], leaf: int) -> Iterator[tuple[pa.Field, int]]:
    for field in fields:
        yield field, leaf
        leaf += _count_leaves(field.type)


def _count_leaves(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_count_leaves(kind.field(index).type) for index in range(kind.num_fields)) or 1


def _count_columns(kind: pa.DataType) -> int:
    return sum(_count_columns(field.type) for field in kind) if pa.types.is_struct(kind) else 1
