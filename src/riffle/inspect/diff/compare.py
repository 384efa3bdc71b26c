"""Match the rows of two builds, and count each change of fate."""

from collections import defaultdict
from typing import Any

import pyarrow as pa

from riffle.engine.summary import Summary
from riffle.errors import RefusedError, explaining_os_errors
from riffle.escaping import as_utf8
from riffle.inspect.diff.plans import SAMPLE, Comparison, compare_plans
from riffle.inspect.query import ADDRESS_AND_FATE, MEMORY, ROWS, Built, Folder, database, relation
from riffle.phrases import some_of
from riffle.storage.duckdb_files import DuckDBFiles
from riffle.storage.places import Named

_SIDES = ("before", "after")
_MOST_EXAMPLES = 1000
_SHOWN = ("source", "file", "row", "url", "dropped_by", "reason", "detail", "copies", "bytes", "excerpt")
_FILES = pa.schema(
    {"side": pa.string(), "source": pa.string(), "file": pa.string(), "pair": pa.int64(), "by_number": pa.bool_()}
)

# In a file whose records may have shifted, a row is known by a URL that it alone has, else by all that is stored of its
# text. Rows that are alike in that are matched in order. Excerpts are hashed, so that the join is small.
_CHANGES = """
WITH lines AS NOT MATERIALIZED (
    SELECT side, pair, by_number, row, dropped_by, reason, copies, bytes, hash(excerpt) AS start, url
    FROM both_rows JOIN files USING (side, source, file)
), shifted AS (
    SELECT * EXCLUDE (url), md5_number(url) AS url,
        count(*) OVER (PARTITION BY side, pair, md5_number(url)) AS sharing
    FROM lines WHERE NOT by_number
), known AS (
    SELECT *, CASE WHEN url IS NOT NULL AND max(sharing) OVER (PARTITION BY pair, url) = 1 THEN url
        ELSE md5_number(concat_ws(' ', url, start, bytes)) END AS content
    FROM shifted
), keyed AS NOT MATERIALIZED (
    SELECT side, pair, row, dropped_by, reason, copies, bytes, start, md5_number('') AS content, row AS number
    FROM lines WHERE by_number
    UNION ALL
    SELECT side, pair, row, dropped_by, reason, copies, bytes, start, content,
        row_number() OVER (PARTITION BY side, pair, content ORDER BY row)
    FROM known
), matched AS (
    SELECT pair, a.row AS row_a, b.row AS row_b, a.dropped_by AS step_a, b.dropped_by AS step_b,
        a.reason AS reason_a, b.reason AS reason_b,
        CASE WHEN b.dropped_by IS NULL THEN coalesce(b.bytes, a.bytes) ELSE coalesce(a.bytes, b.bytes) END AS size,
        unnest(CASE
            WHEN a.row IS NULL OR b.row IS NULL THEN ['fate']
            WHEN a.dropped_by IS NULL AND b.dropped_by IS NULL THEN [
                'none',
                CASE WHEN a.bytes != b.bytes OR a.start != b.start THEN 'text' END,
                CASE WHEN a.copies = b.copies THEN NULL WHEN b.copies = 0 THEN 'held_out'
                    WHEN a.copies = 0 THEN 'no_longer_held_out' ELSE 'copies' END]
            WHEN steps.later = b.dropped_by THEN ['none', CASE WHEN a.reason != b.reason THEN 'reason' END]
            ELSE ['fate'] END) AS change
    FROM (FROM keyed WHERE side = 'before') a
    FULL JOIN (FROM keyed WHERE side = 'after') b USING (pair, content, number)
    LEFT JOIN steps ON steps.earlier = a.dropped_by
)
SELECT change, row_a IS NOT NULL, step_a, row_b IS NOT NULL, step_b, reason_a, reason_b, count(*), sum(size),
    min([hash(pair, row_a, row_b) >> 1, pair, coalesce(row_a, -1), coalesce(row_b, -1)]::BIGINT[], {examples})
        FILTER (change != 'none')
FROM matched WHERE change IS NOT NULL GROUP BY ALL ORDER BY ALL
"""


@explaining_os_errors()
def diff(
    a: Named, b: Named, *, examples: int = 3, memory: int | str = MEMORY, scratch: Folder | None = None
) -> Summary:
    """How the output `b` of a build differs from `a`. Under `rows` is a line for each change of fate."""
    if not 0 <= examples <= _MOST_EXAMPLES:
        raise RefusedError(f"--examples must be from 0 to {_MOST_EXAMPLES:,}, not {examples}.")
    builds = Built.at(a), Built.at(b)
    _require_one_sample(*builds)
    plans = compare_plans(*builds)
    with database(memory, scratch) as (db, stored):
        _create_tables(db, stored, builds, plans)
        lines = _lines(db.sql(_CHANGES.format(examples=max(examples, 1))).fetchall(), examples)
        _fetch_examples(db, lines)
    changes = defaultdict(list)
    for line in lines:
        changes[line["change"] if line["change"] in ("fate", "none") else "other"].append(line)
    return Summary(
        stage="diff",
        recipe=plans.recipe,
        inputs=plans.inputs,
        rows=[{key: value for key, value in line.items() if key != "change"} for line in changes["fate"]],
        rows_with_same_fate=sum(line["rows"] for line in changes["none"]),
        same_fate=changes["other"],
        notes=_notes(plans, builds[0]),
    )


def _require_one_sample(a: Built, b: Built) -> None:
    samples = [built.plan.settings.get(SAMPLE) for built in (a, b)]
    if samples[0] != samples[1]:
        first, second = map(_described, samples)
        raise RefusedError(
            f"{a.root} was built on {first}, and {b.root} on {second}. A sample numbers only its own rows, so they "
            f"cannot be matched. Build both with the same {SAMPLE}, seed and input, or both without {SAMPLE}."
        )


def _described(sample: dict[str, Any] | None) -> str:
    if not sample:
        return "the whole input"
    return f"a sample of {sample['bytes']:,} bytes ({sample['share']:.4%} of its input, seed {sample['seed']})"


def _notes(plans: Comparison, built: Built) -> list[str]:
    sources = built.plan.settings["the order of the sources"]
    shifted = [p.after for p in plans.files if not p.has_same_records and p.before.partition("/")[0] in sources]
    if not shifted:
        return []
    files = some_of(shifted, 1)
    redrawn = "The samples hold other rows, as the files' names or sizes differ. " * plans.is_redrawn
    return [
        f"{redrawn}The rows of {files} may have shifted, so they are matched by URL, or else by their text's size and "
        "start. A row that has no match counts as absent on the other side, even if a step only changed its text."
    ]


def _create_tables(db: Any, stored: DuckDBFiles, builds: tuple[Built, Built], plans: Comparison) -> None:
    files: dict[tuple[str, str, str], tuple[int, bool]] = {}
    for side, built in zip(_SIDES, builds, strict=True):
        relation(db, stored, built.paths(ROWS), ADDRESS_AND_FATE).create_view(f"rows_{side}")
        pairs = {getattr(pair, side): (at, pair) for at, pair in enumerate(plans.files)}
        for name in built.plan.inputs:
            at, pair = pairs.get(name, (len(plans.files) + len(files), None))
            # Names that are not UTF-8 may have become one in the table `rows`.
            by_number = not pair or (pair.has_same_records and as_utf8(both := pair.before + pair.after) == both)
            source, _, file = as_utf8(name).partition("/")
            files[side, source, file] = at, by_number
    listed = [dict(zip(_FILES.names, (*key, *value), strict=True)) for key, value in files.items()]
    db.register("files", pa.Table.from_pylist(listed, _FILES))
    steps = plans.steps | {"output": "output"}
    db.register("steps", pa.table({"earlier": list(steps), "later": list(steps.values())}))
    each = (f"SELECT '{side}' AS side, {', '.join(_SHOWN)} FROM rows_{side}" for side in _SIDES)
    db.sql(f"CREATE VIEW both_rows AS {' UNION ALL '.join(each)}")


def _lines(groups: list[Any], examples: int) -> list[dict[str, Any]]:
    """The groups differ in their reasons too, which a line lists."""
    lines: dict[object, dict[str, Any]] = {}
    for change, in_a, step_a, in_b, step_b, reason_a, reason_b, rows, size, drawn in groups:
        fates = {"change": change, "before": _fate(in_a, step_a), "after": _fate(in_b, step_b)}
        empty = {"rows": 0, "bytes": 0, "reasons": [], "examples": []}
        line = lines.setdefault((change, in_a, step_a, in_b, step_b), fates | empty)
        line["rows"] += rows
        line["bytes"] += int(size)
        line["examples"] = sorted([*line["examples"], *(drawn or ())])[:examples]
        if reason_a or reason_b:
            line["reasons"].append({"before": reason_a, "after": reason_b, "rows": rows})
            line["reasons"].sort(key=lambda own: -own["rows"])
    return sorted(lines.values(), key=lambda line: -line["rows"])


def _fate(is_there: bool, step: str | None) -> str:
    if step in ("kept", "absent"):
        return f"step {step}"
    return step or ("kept" if is_there else "absent")


def _fetch_examples(db: Any, lines: list[dict[str, Any]]) -> None:
    """In place of their addresses."""
    drawn = [own for line in lines for own in line["examples"]]
    wanted = {(side, pair, row) for _, pair, *rows in drawn for side, row in zip(_SIDES, rows, strict=True)}
    if not wanted:
        return
    db.register("wanted", pa.table(list(map(list, zip(*wanted, strict=True))), ["side", "pair", "row"]))
    found = db.sql(
        f"SELECT side, pair, {', '.join(_SHOWN)} FROM both_rows "
        "JOIN (FROM wanted JOIN files USING (side, pair)) USING (side, source, file, row)"
    )
    shown = {(side, pair, own[2]): dict(zip(_SHOWN, own, strict=True)) for side, pair, *own in found.fetchall()}
    for line in lines:
        line["examples"] = [
            {side: shown.get((side, pair, row)) for side, row in zip(_SIDES, rows, strict=True)}
            for _, pair, *rows in line["examples"]
        ]
