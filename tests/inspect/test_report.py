"""The figures of the report, against ones computed here without riffle."""

import json
import math
import random
import re
import shutil
import statistics
from bisect import bisect_left
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from helpers import hub_tokenizer, make_rows, read_rows, write_bytes, write_jsonl, write_parquet
from report_data import CUTS, EDU, ELI5, PRESELECT, Page, run_tasks_here, text, toolkit_columns, whole

import riffle
from riffle.engine.executors.local import LocalExecutor
from riffle.engine.options import Options
from riffle.formats.files.pieces import split
from riffle.inspect.labels import BUILT_IN_LABELS
from riffle.inspect.report import report, scan, write_run_report
from riffle.inspect.report.sketch import Sketch
from riffle.storage.sealed import seal, unseal

CATEGORY_OF_BUCKET = ["Low"] * 7 + ["Medium-Low"] * 5 + ["Medium"] * 6 + ["Medium-High", "High"]
CATEGORIES = list(dict.fromkeys(reversed(CATEGORY_OF_BUCKET)))


def bars(svg):
    """The rows of each named bar."""
    return {name: whole(rows) for name, rows in (text(rect).rsplit(": ", 1) for rect in svg.iter("rect"))}


def edit_summary(folder, **changes):
    path = folder / ".riffle/manifest.json"
    manifest = unseal(path.read_bytes())
    manifest["summary"] |= changes
    path.write_bytes(seal(manifest))


def write_page(root, workers=1):
    with LocalExecutor(Options(workers=workers)) as executor:
        return write_run_report(root, executor)


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    run_tasks_here(monkeypatch)


@pytest.fixture
def make(tmp_path):
    """Reports on a path, on columns (as Parquet) or on rows (as JSONL)."""

    def make(data, **options):
        if isinstance(data, dict):
            data = write_parquet(tmp_path / "data.parquet", data)
        elif isinstance(data, list):
            data = write_jsonl(tmp_path / "data.jsonl", data)
        return report(data, tmp_path / "page.html", **options), Page(tmp_path / "page.html")

    return make


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run with a text field and cuts of its own, which only its records tell."""
    folder = tmp_path_factory.mktemp("run")
    english = [row for row in make_rows(250, random.Random(0)) if "Hauptbahnhof" not in row["text"]]
    rows = [{"id": row["id"], "body": row["text"]} for row in english[:200]]
    write_jsonl(folder / "in/a.jsonl", rows)
    with pytest.MonkeyPatch.context() as patch:
        run_tasks_here(patch)
        riffle.annotate(folder / "in", folder / "annotated", text_field="body")
        riffle.calibrate(folder / "annotated", folder / "cuts.json")
        riffle.run(folder / "in", folder / "out", text_field="body", thresholds=folder / "cuts.json")
    return folder


@pytest.fixture
def run(finished, tmp_path):
    copy = shutil.copytree(finished / "out", tmp_path / "out")
    (copy / "report.html").unlink(missing_ok=True)
    return copy


def test_figures_equal_an_independent_count(make):
    columns = toolkit_columns()
    summary, page = make(columns)
    buckets = {name: [bisect_left(CUTS[name], score) for score in columns[name]] for name in (EDU, ELI5, PRESELECT)}
    own = list(zip(*buckets.values(), strict=True))
    categories = [CATEGORY_OF_BUCKET[max(three)] for three in own]
    tokens = columns["jais_token_count"]

    assert summary["categories"] == Counter(categories)
    assert (summary["rows"], summary["warnings"]) == (2000, [])
    heading, *lines, total = page.table("categories")
    assert heading[2:] == ["Rows", "jais tokens"]
    assert [whole(cell) for cell in total[2:]] == [2000, sum(tokens)]
    for name, _, rows, amount in lines:
        assert rows == f"{categories.count(name):,} {categories.count(name) / 20:.1f}%"
        assert whole(amount) == sum(n for n, category in zip(tokens, categories, strict=True) if category == name)

    for name, found in buckets.items():
        assert bars(page.chart(f"Rows in each bucket of {name}")) == Counter(f"Bucket {b}" for b in found)
    deciders = ["A tie" if three.count(max(three)) > 1 else list(buckets)[np.argmax(three)] for three in own]
    for category, svg in zip(CATEGORIES, page.section("deciders").iter("svg"), strict=True):
        assert bars(svg) == Counter(d for d, c in zip(deciders, categories, strict=True) if c == category)

    for column, table in zip(BUILT_IN_LABELS, page.section("classes").iter("tbody"), strict=True):
        shown = {(text(row[0]), name): rows for row in table for name, rows in bars(row[2]).items()}
        assert shown == Counter(zip((BUILT_IN_LABELS[column][i] for i in columns[column]), categories, strict=True))

    lengths = {name: whole(value) for name, value in page.table("lengths")[1:]}
    assert (lengths["Shortest"], lengths["Longest"]) == (min(tokens), max(tokens))
    assert (lengths["Median"], lengths["Mean"]) == (statistics.median_low(tokens), round(statistics.mean(tokens)))


@pytest.mark.parametrize(("name", "scale"), [(EDU, float), (ELI5, math.log10)])
def test_a_histogram_has_its_cuts_in_place_and_spreads_skewed_scores(make, name, scale):
    scores = toolkit_columns()[name]
    svg = make({"text": ["a"] * len(scores), name: scores})[1].chart(f"Histogram of {name}")
    drawn = [float(line.get("x1")[:-1]) for line in svg.iter("line") if line.get("class") in ("cut", "border")]
    due = [scale(cut) for cut in CUTS[name]]
    slope = (drawn[-1] - drawn[0]) / (due[-1] - due[0])
    assert drawn == pytest.approx([drawn[0] + slope * (cut - due[0]) for cut in due], abs=0.02)
    assert sum(float(rect.get("height")) > 5 for rect in svg.iter("rect")) > 30
    high = [rect for rect in svg.iter("rect") if rect.get("class") == "high"]
    assert float(high[0].get("x")[:-1]) == drawn[-1]
    # The first of those bars straddles the cut.
    inside, straddling = sum(whole(text(rect)) for rect in high[1:]), whole(text(high[0]))
    assert inside <= sum(score > CUTS[name][-1] for score in scores) <= inside + straddling


def test_quantiles_are_within_a_thousandth_in_bounded_memory():
    rng = np.random.default_rng(0)
    numbers = rng.lognormal(0, 1, 400_000) * rng.choice([-1e-5, 1e4], 400_000)
    sketch = sum(map(Sketch.of, np.split(numbers, 8)), Sketch())
    assert len(sketch.values) < 30_000
    for share in (0.01, 0.3, 0.6, 0.99):
        assert sketch.quantile(share) == pytest.approx(np.quantile(numbers, share, method="inverted_cdf"), rel=1e-3)


@pytest.mark.parametrize("write", ["jsonl", "parquet"])
def test_samples_come_from_all_over_a_file_and_name_their_rows(make, tmp_path, monkeypatch, write):
    monkeypatch.setattr(scan, "split", lambda files: split(files, 50_000))
    table, path = pa.table(toolkit_columns()), tmp_path / f"pages.{write}"
    write_jsonl(path, table.to_pylist()) if write == "jsonl" else write_parquet(path, table, row_group_size=150)
    summary, page = make(path)
    rows = [whole(place.removeprefix(f"{path.name}, row ")) - 1 for _, place in page.samples()]
    assert [whole(excerpt) for excerpt, _ in page.samples()] == rows
    assert summary["rows"] == 2000 and len(set(rows)) == 15 and min(rows) < 500 and max(rows) > 1500
    best = [max(bisect_left(CUTS[n], table[n][row].as_py()) for n in (EDU, ELI5, PRESELECT)) for row in rows]
    assert [CATEGORY_OF_BUCKET[bucket] for bucket in best] == [name for name in CATEGORIES for _ in range(3)]


def test_only_sampled_texts_are_read_where_there_is_a_count(make, tmp_path):
    texts = pa.array([b"fine"] * 2999 + [b"\xff"]).view(pa.string())
    path = write_parquet(tmp_path / "a.parquet", {"text": texts, "word_count": [1] * 3000}, row_group_size=2999)
    with pytest.raises(riffle.DataError, match="row 3000"):
        make({"text": texts})
    write_parquet(tmp_path / "b.parquet", {"text": ["fine"] * 300_000, "word_count": [1] * 300_000})
    summary, page = make(f"{path.parent}/[ab].parquet")
    assert summary["rows"] == 303_000 and [excerpt for excerpt, _ in page.samples()] == ["fine"] * 3


def test_real_pages_in_every_format_are_counted(make, shared, web_texts):
    summary, page = make(shared / "web")
    words = [len(page_text.split()) for page_text in web_texts]
    assert (summary["rows"], summary["warnings"]) == (len(words), [])
    lengths = {name: whole(value) for name, value in page.table("lengths")[1:]}
    assert (lengths["Median"], lengths["Longest"]) == (statistics.median_low(words), max(words))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda scores: scores + 0.4, "or higher, where"),
        (lambda scores: scores - 0.4, "or lower, where"),
        (lambda scores: np.minimum(scores, 2.4), "0.0% of the rows are in the top bucket"),
        (lambda scores: scores + 0.05, None),
        (lambda scores: scores[:50] + 5, None),
    ],
)
def test_thresholds_that_do_not_fit_are_warned_of(make, change, complaint):
    scores = change(np.array(toolkit_columns()[EDU]))
    summary, page = make({"text": ["a"] * len(scores), EDU: scores})
    verdict = text(page.section("verdict"))
    assert len(summary["warnings"]) == bool(complaint)
    if complaint:
        assert complaint in summary["warnings"][0] and "riffle calibrate" in verdict and EDU in verdict
    else:
        assert ("thresholds fit this corpus" if len(scores) > 50 else "too few rows") in verdict


def test_thresholds_fit_if_they_do_by_words(make):
    scores = [*toolkit_columns()[EDU], *[0.0] * 2000]
    assert make({"text": ["a"] * 4000, EDU: scores, "word_count": [500] * 2000 + [1] * 2000})[0]["warnings"] == []
    assert "do not fit" in make({"text": ["a"] * 4000, EDU: scores, "word_count": [500] * 4000})[0]["warnings"][0]


@pytest.mark.parametrize(
    ("data", "categories", "warnings"),
    [
        ([], {}, ["There are no rows", "no bytes"]),
        ({"text": pa.array([], pa.string()), EDU: pa.array([], pa.float32())}, {}, ["There are no rows"]),
        ([{"text": "one"}], {"Unscored": 1}, []),
        ({"id": [1, 2]}, {"Unscored": 2}, ["No row has a field 'text'. The fields are 'id'"]),
        ([{"text": "a"}, {"text": None}, {"text": 7}], {"Unscored": 3}, ["1 row (33.3%) with no words"]),
        (
            {"text": ["a"] * 4, EDU: [None, math.nan, math.inf, 1.5]},
            {"Unscored": 2, "High": 1, "Medium": 1},
            ["in 3 rows"],
        ),
        ({"text": ["a"] * 2, EDU: pa.nulls(2), "TopicClassifier": pa.nulls(2)}, {"Unscored": 2}, ["2 rows (100%)"]),
        ({"text": ["a"] * 200, ELI5: [1e-5] * 200, "score": [0.0] * 200}, {"Low": 200}, ["1e-5 in every row"]),
        ([{"text": "a", EDU: "good"}, {"text": "a", EDU: 3}], {"Unscored": 1, "High": 1}, ["not finite in 1 row"]),
        ({"text": ["a"] * 3, "score": [-1e308, 5e-324, 1e308], "word_count": [-1, 2**62, 1]}, {"Unscored": 3}, []),
        ({"text": ["a"] * 3, "score": [0, 5e-324, 1e-310], "FormatClassifier": [-1, 99, 0]}, {"Unscored": 3}, []),
        ({"text": ["a"] * 2, "quality_category": ["High", "Best"]}, {"High": 1, "Unscored": 1}, []),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_odd_input_gives_a_sensible_page(make, data, categories, warnings):
    summary, page = make(data)
    assert +Counter(summary["categories"]) == categories
    assert all(part in found for part, found in zip(warnings, summary["warnings"], strict=True))
    shapes = [value for svg in page.root.iter("svg") for shape in svg for value in shape.attrib.values()]
    assert not re.search(r"\b(nan|inf|None)\b", " ".join([text(page.root.find("body")), *shapes]))
    assert all(0 <= float(value[:-1]) <= 100 for value in shapes if value.endswith("%"))


def test_numbers_in_csv_and_a_nested_text_field_are_read(make, tmp_path):
    path = write_bytes(tmp_path / "a.csv", f"text,{EDU}\na,3\nb,0.1\n".encode())
    assert +Counter(make(path)[0]["categories"]) == {"High": 1, "Low": 1}
    for counts in ({}, {"word_count": [2]}):
        page = make({"doc": [{"body": "two words"}], **counts}, text_field="doc.body")[1]
        assert page.samples()[0][0] == "two words" and page.table("lengths")[-1] == ["Longest", "2"]


def test_stored_cuts_and_labels_win_and_disagreeing_files_are_warned_of(make, tmp_path):
    for name, shift in (("a", 0), ("b", 100)):
        notes = {"thresholds": {EDU: [shift + i for i in range(19)]}, "labels": {"tone": ["calm", "loud"]}}
        table = pa.table({"text": ["a"], EDU: [12.5], "tone": [1]}, metadata={"riffle": json.dumps(notes)})
        write_parquet(tmp_path / f"in/{name}.parquet", table)
    summary, page = make(tmp_path / "in")
    assert +Counter(summary["categories"]) == {"Medium": 1, "Low": 1}
    assert "store different thresholds" in summary["warnings"][0]
    assert page.table("classes")[1][:2] == ["loud", "2 100%"]


def test_a_run_counts_each_row_once_however_it_is_entered(make, finished, run):
    rows = read_rows(run / "shuffled")
    for folder in (run, run / "quality", run / "shuffled"):
        summary, page = make(folder)
        assert summary["categories"] == Counter(row["quality_category"] for row in rows)
        assert summary["warnings"] == []
        assert whole(page.table("categories")[-1][-1]) == sum(len(row["body"].split()) for row in rows)
    summary, page = make(run / "shuffled/Low")
    assert summary["warnings"] == [] and "chosen by category" in text(page.section("verdict"))
    assert make(finished / "annotated")[0]["rows"] == 200
    assert "more than once" in make(run.parent)[0]["warnings"][0]


def test_a_run_that_kept_few_columns_is_read_from_its_annotation(make, finished, run):
    ran = riffle.run(
        finished / "in", run, text_field="body", thresholds=finished / "cuts.json", columns="id", update=True
    )
    summary, page = make(run)
    assert (summary["categories"], summary["warnings"]) == (ran["categories"], [])
    assert all(place.startswith("annotated/") for _, place in page.samples())


def test_given_thresholds_show_what_they_would_do(make, run, tmp_path):
    (tmp_path / "cuts.json").write_text(json.dumps({"lite_edu_score": list(range(100, 119))}))
    summary, page = make(run, thresholds=tmp_path / "cuts.json")
    assert +Counter(summary["categories"]) == {"Low": 200}
    assert f"{200 - len(read_rows(run / 'shuffled/Low'))} rows would change" in text(page.section("categories"))


def test_shards_away_from_their_run_keep_their_categories(make, run):
    rows = read_rows(run / "shuffled")
    summary, _ = make(rows, text_field="body")
    assert summary["categories"] == Counter(row["quality_category"] for row in rows)
    assert "bucketed by other cuts" in summary["warnings"][0]


def test_the_bytes_depend_on_neither_workers_nor_place(run, tmp_path, monkeypatch):
    report(run, tmp_path / "asked.html", workers=1)
    monkeypatch.undo()  # Real workers, with a task for each file.
    monkeypatch.setattr(scan, "PIECE_BYTES", 1)
    moved = run.rename(tmp_path / "elsewhere")
    (moved / ".riffle/manifest.json").unlink()  # As it is while the run writes the page.
    write_page(moved, workers=2)
    assert (moved / "report.html").read_bytes() == (tmp_path / "asked.html").read_bytes()
    assert tmp_path.name not in (moved / "report.html").read_text()


def test_a_current_page_is_kept_and_any_other_is_made_again(run, tmp_path, monkeypatch):
    first, path = write_page(run), run / "report.html"
    written = path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(LocalExecutor, "map", None)
        assert write_page(run) == first
    assert json.loads(json.dumps(first))["rows"] == 200

    path.write_bytes(written[:-100])
    write_page(run)
    assert path.read_bytes() == written
    (tmp_path / "cuts.json").write_text(json.dumps({"lite_edu_score": list(range(100, 119))}))
    report(run, path, thresholds=tmp_path / "cuts.json")
    assert write_page(run) == first
    edit_summary(run / "annotated", files_cut=["a.jsonl"])
    assert "cut short" in write_page(run)["warnings"][0]


def test_what_the_steps_removed_is_shown(make, run):
    rejected = {"no text": 2, "not JSON": 5}
    edit_summary(run / "annotated", rows_in=207, rows_rejected=7, rejected=rejected, files_unread=["notes.txt"])
    edit_summary(run / "quality", repairs={"NaN": 4})
    sources = {"High": {"rows_in": 10, "rows_out": 30, "bytes": 3000}, "Low": {"rows_in": 9, "bytes": 1000}}
    edit_summary(run / "shuffled/Low", rows_held_out=3, rows_repeated=20, sources=sources)
    edit_summary(run / "shuffled/Medium", rows_held_out=1, tokens=1234)
    write_jsonl(run / "_rejected/a.jsonl", [{"file": "/data/a.jsonl", "place": "line 3", "reason": "not JSON"}] * 7)
    summary, page = make(run)
    assert page.table("steps") == [
        ["Step", "Rows in", "Rejected", "Held out", "Repeated", "Rows out"],
        ["annotate", "207", "7", "0", "0", "200"],
        ["bucket", "200", "0", "0", "0", "200"],
        ["shuffle", "200", "0", "4", "20", "200"],
    ]
    assert page.table("rejected")[1:] == [["annotate", "not JSON", "5"], ["annotate", "no text", "2"]]
    assert page.table("rejected", 1)[1:] == [["a.jsonl", "line 3", "not JSON"]] * 5
    assert page.table("changed")[1:] == [["bucket", "NaN", "4"]]
    assert page.table("files", 1)[1] == ["High", "10", "30", "3 kB 75.0%"]
    assert {row[0]: row[2] for row in page.table("files")}["shuffled/Medium/"] == "1,234"
    assert ["shuffle", "--seed", "42"] in page.table("settings", 1) and "lite-v1" in page.table("settings")[1][1]
    assert "7 rows rejected" in summary["warnings"][0] and "notes.txt" in summary["warnings"][1]


def test_a_run_writes_the_page_with_the_rows_that_it_rejected(tmp_path, out):
    write_bytes(tmp_path / "in/a.jsonl", b'{"text": "fine"}\n{oops\n')
    summary = riffle.run(tmp_path / "in", out, on_error="skip")
    [reason] = summary["rejected"]
    assert Page(out / "report.html").table("rejected", 1)[1:] == [["a.jsonl", "line 2", reason]]
    assert summary["report"]["warnings"][0].startswith(f"1 row rejected. The commonest reason: {reason}")


def test_a_run_with_a_stray_a_lost_file_or_no_end_is_not_trusted(make, run):
    write_jsonl(run / "quality/stray.jsonl", [{"body": "a"}])
    assert "has 201 rows, but riffle wrote 200" in make(run)[0]["warnings"][0]
    next((run / "quality/Low").iterdir()).unlink()
    with pytest.raises(riffle.RefusedError, match="is missing"):
        make(run)
    (run / ".riffle/manifest.json").unlink()
    with pytest.raises(riffle.RefusedError, match="unfinished"):
        make(run)


def test_a_page_in_the_input_does_not_report_itself(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    assert [report(tmp_path, tmp_path / "page.html")["warnings"] for _ in range(2)] == [[], []]
    assert "page.html" in report(tmp_path, tmp_path / "other.html")["warnings"][0]


def test_refusals_leave_every_file_as_it_was(tmp_path):
    data, mine = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}]), write_bytes(tmp_path / "mine.html", b"<p>mine")
    cuts = write_bytes(tmp_path / "cuts.json", json.dumps({"other_score": list(range(19))}).encode())
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for source, target, options, message in [
        (data, data, {}, "named like a data file"),
        (data, mine, {}, "not a report"),
        (data, tmp_path, {}, "is a folder"),
        (data, mine / "page.html", {}, "Cannot write"),
        (tmp_path / "absent", tmp_path / "page.html", {}, "does not exist"),
        (data, tmp_path / "page.html", {"thresholds": cuts}, "has cuts for 'other_score'"),
    ]:
        with pytest.raises(riffle.RefusedError, match=message):
            report(source, target, **options)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_what_the_report_itself_skips_is_a_warning(tmp_path):
    write_bytes(tmp_path / "in/a.jsonl", b'{"text": "fine"}\n{oops\n{oops\n')
    write_bytes(tmp_path / "in/b.parquet", b"404: Not Found")
    [warning] = riffle.report(tmp_path / "in", tmp_path / "r.html", on_error="skip").warnings
    assert warning.startswith("3 bad records skipped, in 2 files. See a.jsonl, b.parquet (not valid JSON: 2; a server")


def test_an_input_file_of_no_bytes_is_a_warning(tmp_path, out):
    write_bytes(tmp_path / "in/a.jsonl", b'{"text": "fine"}\n')
    write_bytes(tmp_path / "in/b.jsonl", b"")
    for summary in (riffle.run(tmp_path / "in", out).report, riffle.report(tmp_path / "in", tmp_path / "r.html")):
        assert summary["warnings"] == ["Some input files have no bytes. A download may have failed: b.jsonl."]


def test_token_files_are_refused_as_another_type(corpus, out, tmp_path):
    riffle.tokenize(corpus, out, tokenizer=hub_tokenizer("openai-community/gpt2"))
    with pytest.raises(riffle.RefusedError, match=r"Found no data files .* of other types"):
        riffle.report(out, tmp_path / "r.html")
