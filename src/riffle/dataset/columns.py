"""Choose, rename and check columns, and tell their types. Nothing here is cached."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from riffle.dataset.rows import Derived, Row, Rows, RowView, after, below_views
from riffle.errors import RefusedError, import_extra
from riffle.functions.fingerprint import Parts
from riffle.phrases import suggestion
from riffle.storage.identity import hash_value

_MOST_ROWS_LOOKED_AT = 1000


def require_columns(rows: Rows, option: str, names: Sequence[str]) -> None:
    """A name that the source lacks can only be a function's, so rows are computed until it is found."""
    present = dict.fromkeys(rows.inherited_columns())
    if not present.keys() >= set(names) and rows.known_columns() is None:
        if not len(rows):
            return
        present |= dict.fromkeys(rows.column_names())
        for index in _spread(len(rows), _MOST_ROWS_LOOKED_AT):
            if present.keys() >= set(names):
                break
            present |= dict.fromkeys(rows.get([index])[0])
    if present and (unknown := [name for name in names if name not in present]):
        hint = suggestion(str(unknown[0]), map(str, present), 0.6)
        raise RefusedError(f"{option} names {unknown[0]!r}, but the columns are {list(present)}.{hint}")


def _spread(size: int, count: int) -> range:
    return range(0, size, -(-size // count) or 1)


class _Reshaped(Derived):
    """`reshape` takes a dict to another, and serves for a row as for its names and types."""

    def __init__(self, parent: Rows, operation: str, argument: Any, reshape: Callable[[Any, Row], Row]) -> None:
        super().__init__(parent)
        self._operation, self._argument, self._reshape = operation, argument, partial(reshape, argument)

    def get(self, indices: Sequence[int]) -> list[Row]:
        return list(map(self._reshape, self._parent.get(indices)))

    def parts(self) -> Parts:
        return after(self._parent, self._operation, {"columns": hash_value(repr(self._argument))})

    def title(self) -> str:
        return f"{self._parent.title()}.{self._operation}(...)"

    def _names(self, names: list[str]) -> list[str]:
        return list(self._reshape(dict.fromkeys(names)))

    def known_columns(self) -> list[str] | None:
        return None if (known := self._parent.known_columns()) is None else self._names(known)

    def inherited_columns(self) -> list[str]:
        return self._names(self._parent.inherited_columns())

    def columns_judged_by(self, index: int) -> list[str]:
        return self._names(self._parent.columns_judged_by(index))

    def stored_features(self) -> dict[str, Any]:
        return self._reshape(self._parent.stored_features())


def _without(names: list[str], row: Row) -> Row:
    for name in names:
        row.pop(name, None)
    return row


def _only(names: list[str], row: Row) -> Row:
    return {name: row[name] for name in names if name in row}


def _renamed(new_names: dict[str, str], row: Row) -> Row:
    renamed = {new_names.get(name, name): value for name, value in row.items()}
    if len(renamed) < len(row):
        _refuse_clash(new_names, row)
    return renamed


def _refuse_clash(new_names: Mapping[str, str], names: Iterable[str]) -> None:
    taken = [name for name in names if name not in new_names]
    for new in new_names.values():
        if new in taken:
            raise RefusedError(f"Two columns would be named {new!r}. Remove or rename the other one first.")
        taken.append(new)


def _reshaped(rows: Rows, operation: str, argument: Any, reshape: Callable[[Any, Row], Row]) -> Rows:
    require_columns(rows, operation, list(argument))
    return below_views(rows, lambda leaf: _Reshaped(leaf, operation, argument, reshape))


def remove_columns(rows: Rows, names: list[str]) -> Rows:
    return _reshaped(rows, "remove_columns", names, _without)


def select_columns(rows: Rows, names: list[str]) -> Rows:
    return _reshaped(rows, "select_columns", names, _only)


def rename_columns(rows: Rows, new_names: dict[str, str]) -> Rows:
    if not all(isinstance(name, str) and name for name in new_names.values()):
        raise RefusedError(f"A column's new name must be a string that is not empty, but they are {new_names}.")
    renamed = _reshaped(rows, "rename_columns", new_names, _renamed)
    _refuse_clash(new_names, rows.known_columns() or ())
    return renamed


class _AllColumns:
    """Found when a row is first read, since a mapped part must compute one to tell its own."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        self._parts = parts

    @cached_property
    def are_known(self) -> bool:
        return all(part.known_columns() is not None for part in self._parts)

    @cached_property
    def lacking(self) -> list[list[str]]:
        """For each part."""
        own = [part.column_names() for part in self._parts]
        names = dict.fromkeys(name for names in own for name in names)
        return [[name for name in names if name not in present] for present in own]


class _Filled(Derived):
    def __init__(self, parent: Rows, columns: _AllColumns, part: int) -> None:
        super().__init__(parent)
        self._columns, self._part = columns, part

    @property
    def _lacking(self) -> list[str]:
        return self._columns.lacking[self._part]

    def get(self, indices: Sequence[int]) -> list[Row]:
        rows = self._parent.get(indices)
        for name in self._lacking:
            for row in rows:
                row.setdefault(name)
        return rows

    def parts(self) -> Parts:
        added = {"columns": hash_value(repr(self._lacking))} if self._lacking else {}
        return after(self._parent, "concatenate", added)

    def title(self) -> str:
        return self._parent.title()

    def known_columns(self) -> list[str] | None:
        return [*self._parent.column_names(), *self._lacking] if self._columns.are_known else None

    def columns_judged_by(self, index: int) -> list[str]:
        return [*self._parent.columns_judged_by(index), *self._lacking]


def with_all_columns(parts: Sequence[Rows]) -> list[Rows]:
    columns = _AllColumns(parts)
    if columns.are_known and not any(columns.lacking):
        return list(parts)
    return [below_views(rows, partial(_Filled, columns=columns, part=number)) for number, rows in enumerate(parts)]


def features(rows: Rows) -> Any:
    """The types that the sources store, where the values still have them. The others are judged by a sample."""
    datasets = import_extra("datasets", "datasets", "`features`")
    is_computed = rows.known_columns() is None
    if not len(rows) and not is_computed and isinstance(rows, RowView):
        return features(rows.parents()[0])
    names, stored, found = rows.column_names(), rows.stored_features(), dict[str, Any]()
    for count in (1, 30, _MOST_ROWS_LOOKED_AT) if is_computed else (_MOST_ROWS_LOOKED_AT, max(len(rows), 1)):
        if not (untyped := [name for name in names if name not in found or "'null'" in repr(found[name])]):
            break
        if not is_computed and all(name in stored for name in untyped):
            found |= {name: stored[name] for name in untyped}
            break
        values: dict[str, list[Any]] = {name: [] for name in untyped}
        for row in (rows.get([index])[0] for index in _spread(len(rows), count)):
            for name, column in values.items():
                if row.get(name) is not None and len(column) < _MOST_ROWS_LOOKED_AT:
                    column.append(row[name])
        for name, column in values.items():
            keeps_type = name in stored and (not is_computed or fits(datasets, stored[name], column))
            found[name] = stored[name] if keeps_type else judged(datasets, name, column)
    return datasets.Features({name: found[name] for name in names})


def fits(datasets: Any, feature: Any, values: list[Any]) -> bool:
    kind = datasets.Features({"column": feature}).type[0].type
    try:
        return isinstance(kind, pa.BaseExtensionType) or repr(pa.array(values, kind).to_pylist()) == repr(values)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        return False


def judged(datasets: Any, name: str, values: list[Any]) -> Any:
    try:
        return datasets.Dataset.from_dict({name: values}).features[name]
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        return datasets.Json()  # No one type holds them.
