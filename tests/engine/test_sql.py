"""A step's SQL gives a row the same result, whatever rows stand beside it."""

import datetime
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from riffle.engine.sql import Condition, Sql, closing_duckdb
from riffle.errors import DataError
from riffle.formats.bad_input import bad_input, fail
from riffle.formats.batch import Batch
from riffle.formats.jsonl.lines import PLACE, Lines
from riffle.formats.reader import View, parse_lines


@pytest.fixture(autouse=True)
def own_connection():
    with closing_duckdb():
        yield


def error(row, problem):
    return bad_input(Path("a"), f"row {row}", problem)


def batch_of(rows):
    (batch,) = parse_lines([Lines.joined([json.dumps(row).encode() for row in rows], error)], View(), Counter(), fail)
    return batch


@pytest.mark.parametrize(
    ("text", "rows", "expected"),
    [
        ("n > 1", [{"n": 2}, {}, {"n": 0.5}], [True, None, False]),
        ("N > 1", [{"n": 2}, {"other": 1}], [True, None]),
        ("meta.lang = 'en'", [{"meta": {"lang": "en"}}, {"meta": {"x": 1}}, {"meta": "text"}], [True, None, None]),
        ("meta['lang'] = 'en'", [{"meta": {"lang": "en"}}, {"meta": {"x": 1}}], [True, None]),
        ("meta.lang = 'en'", [{"meta.lang": "en"}], [True]),
        ("id::varchar = '7'", [{"id": 7}, {"id": "7"}, {"id": "x"}], [True, True, False]),
        ("a / b > 0.5", [{"a": 0, "b": 0}, {"a": 1, "b": 1}, {"a": 1, "b": 0}], [None, True, None]),
        ("year(day::date) > 2020 or year(absent) = 1", [{"day": "2021-01-01"}, {}], [True, None]),
        (
            "len(list_filter(tags, lambda tag: tag = wanted)) > 0",
            [{"tags": ["a"], "wanted": "a"}, {"tags": []}],
            [True, False],
        ),
        ("text.lower() = 'a' -- a comment", [{"text": "A"}, {}], [True, None]),
        ("order", [{"order": True}, {}], [True, None]),
    ],
)
def test_a_condition_alone_and_among_other_rows(text, rows, expected):
    condition = Condition.parse(text)
    assert condition.verdicts(batch_of(rows)).to_pylist() == expected
    assert [condition.verdicts(batch_of([row]))[0].as_py() for row in rows] == expected


def test_nan_is_null_narrow_numbers_are_widened_and_time_is_in_utc(monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    late = datetime.datetime(2020, 12, 31, 23, tzinfo=datetime.timezone.utc)
    columns = {"x": pa.array([np.nan, 0.1], pa.float32()), "n": pa.array([100, 100], pa.int8()), "t": [late, None]}
    batch = Batch(pa.record_batch(columns), error, np.zeros(2, PLACE))
    assert Condition.parse("x > 0.1").verdicts(batch).to_pylist() == [None, True]
    assert Sql.parse("n * n * 0.5").column(batch)[1].to_pylist() == [5000.0] * 2
    assert Sql.parse("year(t)").column(batch)[1].to_pylist() == [2020, None]


def test_a_failure_names_its_row():
    with pytest.raises(DataError, match=r"a, row 5: the step '' cannot evaluate 'n::int > 1' .*'five'.*try_cast"):
        Condition.parse("n::int > 1").verdicts(batch_of([{"n": "five" if n == 5 else str(n)} for n in range(9)]))
