"""Expressions of SQL that see one row. DuckDB parses and evaluates them, and can reach nothing but the rows."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from typing_extensions import Self

from riffle.errors import RefusedError
from riffle.formats.batch import Batch, Column, named
from riffle.formats.columns import fields
from riffle.formats.columns.conform import interleave, unquoted
from riffle.formats.columns.originals import with_originals
from riffle.formats.columns.schema import column_from_values, contains_json, is_json, with_leaves

NO_EXTENSIONS = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_WORD = re.compile(r"(?!true$|false$|null$)[^\W\d]\w*", re.IGNORECASE)
_UNSTABLE = re.compile(
    r"random|setseed|uuid(v\d)?|gen_random_uuid|now|today|ago|(next|curr|set)val|stats|vector_type|getvariable"
    r"|(get_)?current_\w+|localtime(stamp)?|transaction_timestamp|txid_current|version|sleep_ms|write_log|pg_\w+"
)
_CLOCKS = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")
_BEYOND_ONE_ROW = {"WINDOW": "a window", "SUBQUERY": "a subquery", "STAR": "`*`", "PARAMETER": "a parameter"}
_BEYOND_ONE_ROW["POSITIONAL_REFERENCE"] = "a column's number"
# Some functions must know the type of a field that is absent.
_TYPES_OF_ABSENT = (pa.null(), pa.timestamp("us"), pa.float64())
_WIDE_INTEGER = pa.decimal128(38, 0)


def connect(**settings: Any) -> Any:
    import duckdb

    connection = duckdb.connect(config=settings)
    connection.sql("SET TimeZone = 'UTC'; SET ieee_floating_point_ops = false")
    if not duckdb.__version__.startswith("1."):
        connection.sql("SET error_on_division_by_zero = false")
    return connection


@cache
def _connection(pid: int) -> Any:
    return connect(threads=1, enable_external_access=False, **NO_EXTENSIONS)


@contextlib.contextmanager
def closing_duckdb() -> Iterator[None]:
    """For a process that will fork, which DuckDB's threads would not survive."""
    try:
        yield
    finally:
        if _connection.cache_info().currsize:
            _connection(os.getpid()).close()
        _connection.cache_clear()


def quoted_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def problem_of(error: Exception) -> str:
    return " ".join(str(error).partition("\n\nLINE ")[0].partition("\tCandidate")[0].split()).rstrip(".")


def remedy_for(problem: str) -> str:
    if "lambda" in problem.lower():
        return "Write a lambda as `lambda x: x > 1`"
    is_of_types = re.search("cast|convert|not a number", problem, re.IGNORECASE)
    return "Mend the SQL" + "; try_cast(FIELD AS DOUBLE) makes a number of a text, or else null" * bool(is_of_types)


class Sql:
    is_condition: ClassVar[bool] = False

    def __init__(self, text: str, code: str, fields: tuple[str, ...]) -> None:
        """`text` is as the user wrote it. `code` has one quoted name for each field."""
        self.text, self.code, self.fields = text, code, fields
        self.step = ""
        """Names it in an error."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sql) and other.code == self.code

    def __hash__(self) -> int:
        return hash(self.code)

    @classmethod
    def parse(cls, text: object) -> Self:
        if not isinstance(text, str) or not text.strip():
            raise RefusedError("it must be SQL, in quotes")
        if _WORD.fullmatch(name := text.strip()) and name.lower() not in _CLOCKS:  # It may be a keyword.
            return cls(text, f'"{name}"', (name,))
        parsed = json.loads(_call("json_serialize_sql", f"SELECT (\n{text}\n)"))
        if parsed["error"]:
            raise RefusedError(f"it is not valid SQL ({parsed['error_message']}). Put text in single quotes")
        node = parsed["statements"][0]["node"]
        if len(parsed["statements"]) > 1 or len(node.get("select_list", ())) != 1 or node.get("where_clause"):
            raise RefusedError("it must be one expression")
        found: dict[str, str] = {}
        _name_fields(node["select_list"], frozenset(), found)
        code = _call("json_deserialize_sql", json.dumps(parsed)).removeprefix("SELECT ")
        return cls(text, code, tuple(found.values()))

    @property
    def is_field(self) -> bool:
        return len(self.fields) == 1 and self.code.strip('"') == self.fields[0]

    def result_type(self, types: dict[str, pa.DataType]) -> pa.DataType:
        """Raises RefusedError unless it can be evaluated on fields of those types."""
        import duckdb

        columns = [named(name, pa.nulls(0, types.get(name, pa.null()))) for name in self.fields]
        try:
            # Only a filter refuses aggregates, and all else that changes the number of rows.
            Sql(self.text, f"({self.code}) IS NULL", self.fields)._run(columns, 0, as_filter=True)
            result = self._run(columns, 0)
            # Of a field whose type is not known, DuckDB 1 makes an integer.
            if len(types) < len(self.fields) and result.type == pa.int32():
                return pa.null()
            self._typed(result)
            return result.type
        except duckdb.Error as error:
            problem = problem_of(error).replace("WHERE clause cannot contain", "a step sees one row, so it cannot have")
            raise RefusedError(problem) from None

    def column(self, batch: Batch, name: str = "value") -> Column:
        """An absent field or a NaN is null. A row's result depends on that row alone."""
        columns = [_field(batch, own, exact=True) for own in self.fields]
        if self.is_field and not self.is_condition:
            return columns[0][0].with_name(name), columns[0][1]
        mixed = [fields.values(batch, field.name) for field, _ in columns if contains_json(field)]
        if not mixed:
            return named(name, self._evaluate(batch, columns))
        alike: dict[tuple[object, ...], list[int]] = {}
        for row, values in enumerate(zip(*mixed, strict=True)):
            alike.setdefault(tuple(map(_kind, values)), []).append(row)
        return interleave([(rows := np.array(own), self._of_alike(batch.take(rows), name)) for own in alike.values()])

    def _of_alike(self, batch: Batch, name: str) -> Column:
        """SQL has one type for a field, so it sees these rows loosely."""
        columns = [_for_sql(batch, own) for own in self.fields]
        result = named(name, self._evaluate(batch, columns))
        nested = [column for column in columns if pa.types.is_nested(column[1].type)]
        if not nested or not pa.types.is_nested(result[1].type):
            return result
        seen = batch.of_columns(nested)
        pairs = [zip(fields.values(seen, f.name), fields.values(batch, f.name), strict=True) for f, _ in nested]
        results = fields.values(batch.of_columns([result]), name)
        restored = [with_originals(value, own) for value, *own in zip(results, *pairs, strict=True)]
        return column_from_values(name, restored, exact=True)

    def numbers(self, batch: Batch) -> NDArray[np.float64]:
        """NaN for null."""
        return fields.numbers(batch.of_columns([self.column(batch, self.text)]), self.text)

    def exact_numbers(self, batch: Batch) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """As `numbers`, also for dates, and what each float lacks of a large integer."""
        field, array = self.column(batch, self.text)
        if pa.types.is_timestamp(array.type) or pa.types.is_date(array.type):
            in_zone = pa.timestamp("us", getattr(array.type, "tz", None))
            field, array = named(self.text, array.cast(in_zone, safe=False).cast(pa.int64()))
        own = batch.of_columns([(field, array)])
        values, rests = fields.numbers(own, self.text), np.zeros(len(batch))
        if not pa.types.is_floating(array.type) and len(large := np.flatnonzero(abs(values) >= 2**53)):
            exact = fields.values(own.take(large), self.text)
            rests[large] = [value - int(float(value)) if isinstance(value, int) else 0 for value in exact]
        return values, rests

    def strings(self, batch: Batch) -> pa.Array:
        """To tell groups by. A null is spelled `null`."""
        field, array = self.column(batch, self.text)
        if is_json(field) or pa.types.is_nested(array.type) or pa.types.is_floating(array.type):
            values = fields.values(batch.of_columns([(field, array)]), self.text)
            return pa.array(map(_spelled, values), pa.large_string(), size=len(values))
        return array.cast(pa.large_string()).fill_null("null")

    def _evaluate(self, batch: Batch, columns: list[Column]) -> pa.Array:
        import duckdb

        try:
            return self._typed(self._run(columns, len(batch)))
        except (duckdb.Error, RefusedError) as error:
            # Halving finds the row.
            for start, end in ((0, len(batch) // 2), (len(batch) // 2, len(batch))) if len(batch) > 1 else ():
                self._evaluate(batch.part(start, end), [(field, array[start:end]) for field, array in columns])
            problem = f"the step {self.step!r} cannot evaluate {self.text!r} ({problem_of(error)})"
            raise batch.error(0, f"{problem}. {remedy_for(problem)}") from None

    def _run(self, columns: list[Column], rows: int, *, as_filter: bool = False) -> pa.Array:
        import duckdb

        for absent in _TYPES_OF_ABSENT:
            table = pa.table(
                {f.name: pa.nulls(rows, absent) if a.type == pa.null() else _widened(a) for f, a in columns}
                or {"no field": pa.nulls(rows)}
            )
            try:
                relation = _connection(os.getpid()).from_arrow(table.__arrow_c_stream__())
                result = relation.filter(self.code) if as_filter else relation.select(self.code)
                return pa.table(result).column(0).combine_chunks()
            except duckdb.BinderException as error:
                if "best candidate" not in str(error) or absent == _TYPES_OF_ABSENT[-1]:
                    raise
        raise AssertionError

    def _typed(self, array: pa.Array) -> pa.Array:
        """Without the types that DuckDB makes up for a null or a literal."""
        if len(array) and array.null_count == len(array):
            return pa.nulls(len(array), pa.bool_() if self.is_condition else pa.null())
        if self.is_condition and array.type not in (pa.bool_(), pa.null()):
            raise RefusedError(f"it gives {array.type}, not true or false. Compare it with something")
        if with_leaves(array.type, lambda kind: pa.null() if pa.types.is_interval(kind) else kind) != array.type:
            raise RefusedError("it gives an interval, which shards cannot hold. epoch(...) gives its seconds")
        # Through their digits, so that 1.1 is the float that it spells.
        if (spelled := with_leaves(array.type, partial(_for_decimal, pa.string()))) != array.type:
            with contextlib.suppress(pa.ArrowInvalid):
                return array.cast(spelled).cast(with_leaves(array.type, partial(_for_decimal, None)))
        return _without_nan(array)


class Condition(Sql):
    is_condition = True

    def verdicts(self, batch: Batch) -> pa.Array:
        """True, false or null."""
        return self.column(batch)[1]


def first_failing(conditions: Sequence[Condition], batch: Batch) -> NDArray[np.int64]:
    """For each row: twice the number of the first that is not true, plus one if that is null. -1 if all are true."""
    cases = (f"WHEN ({c.code}) IS NOT TRUE THEN {2 * n} + (({c.code}) IS NULL)::INT" for n, c in enumerate(conditions))
    names = {name.lower(): name for condition in conditions for name in condition.fields}
    joined = Sql(conditions[0].text, f"CASE {' '.join(cases)} ELSE -1 END", tuple(names.values()))
    joined.step = conditions[0].step
    return joined.column(batch)[1].to_numpy().astype(np.int64)


def _call(function: str, argument: str) -> str:
    return _connection(os.getpid()).execute(f"SELECT {function}(?)", [argument]).fetchall()[0][0]


def _name_fields(node: Any, bound: frozenset[str], found: dict[str, str]) -> None:
    """Give each path into a row one dotted name, and note it. `bound` are the parameters of lambdas."""
    if isinstance(node, list):
        for item in node:
            _name_fields(item, bound, found)
    if not isinstance(node, dict):
        return
    function, path = node.get("function_name", "").lower(), _path(node)
    if beyond := _BEYOND_ONE_ROW.get(node.get("class", "")):
        raise RefusedError(f"a step sees one row, so it cannot have {beyond}. `keep` with `top` ranks rows")
    is_clock = path is not None and len(path) == 1 and path[0].lower() in _CLOCKS
    is_age = function == "age" and len(node.get("arguments") or node.get("children") or ()) == 1
    if _UNSTABLE.fullmatch(function) or is_clock or is_age:
        name = path[0] if path else function
        raise RefusedError(
            f"{name} would differ from run to run. Write a date out; hash(text) % 100 < 5 draws a sample"
        )
    if path and path[0].lower() not in bound:
        name = found.setdefault(".".join(path).lower(), ".".join(path))
        alias = node.get("alias", "")
        node.clear()
        node.update({"class": "COLUMN_REF", "type": "COLUMN_REF", "alias": alias, "column_names": [name]})
        return
    # As in text.lower().
    if (owner := node.get("catalog") or node.get("schema")) and owner.lower() not in {"main", "system", *bound}:
        found.setdefault(owner.lower(), owner)
    if node.get("class") == "LAMBDA" and (node.get("syntax_type") != "SINGLE_ARROW" or not _literal(node["expr"])):
        _name_fields(node["lhs"], frozenset(), parameters := dict[str, str]())
        _name_fields(node["expr"], bound.union(parameters), found)
    else:
        _name_fields(list(node.values()), bound, found)


def _path(node: dict[str, Any]) -> list[str] | None:
    """Of `a.b` or `a['b']`."""
    if node.get("type") == "ARRAY_EXTRACT" and (key := _literal(node["children"][1])):
        return (outer := _path(node["children"][0])) and [*outer, key]
    return node.get("column_names")


def _literal(node: dict[str, Any]) -> str | None:
    value = node["literal"]["text"] if node.get("literal", {}).get("kind") == "STRING" else None
    return value if isinstance(value := value or node.get("value", {}).get("value"), str) else None


def _kind(value: Any) -> object:
    if type(value) is not int or -(2**63) <= value < 2**63:
        return type(value)
    return _WIDE_INTEGER if abs(value) < 10**_WIDE_INTEGER.precision else "digits"


def _for_sql(batch: Batch, name: str) -> Column:
    """Of rows in which the field is of one kind."""
    field, array = _field(batch, name)
    if is_json(field) and _kind(fields.values(batch.part(0, 1), name)[0]) is _WIDE_INTEGER:
        return named(name, array.cast(_WIDE_INTEGER))
    return unquoted(field, array)


def _field(batch: Batch, name: str, *, exact: bool = False) -> Column:
    if name.lower() == "file":
        return named(name, batch.mark("file"))
    field, array = fields.column(batch, name, exact=exact)
    return (
        (field, _without_nan(array)) if array.null_count < len(array) else column_from_values(name, [None] * len(array))
    )


def _for_decimal(wanted: pa.DataType | None, kind: pa.DataType) -> pa.DataType:
    if not pa.types.is_decimal(kind):
        return kind
    return (pa.float64() if kind.scale else pa.int64()) if wanted is None else wanted


def _without_nan(array: pa.Array) -> pa.Array:
    if pa.types.is_floating(array.type) and pc.any(is_nan := pc.is_nan(array)).as_py():
        return pc.if_else(is_nan, None, array)
    return array


def _widened(array: pa.Array) -> pa.Array:
    """DuckDB would round a literal to a narrow float, and overflow a narrow integer."""
    if pa.types.is_floating(array.type):
        return array.cast(pa.float64())
    return array.cast(pa.int64()) if pa.types.is_integer(array.type) and array.type.bit_width < 64 else array


def _spelled(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
