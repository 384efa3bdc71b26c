"""`--repeat` and `--holdout`, in `shuffle` and in `run`."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from helpers import cli, hub_tokenizer, read_jsonl, read_lines, read_rows, snapshot, write_jsonl, write_parquet
from scipy import stats

import riffle

REPEAT = {"a": 3, "b": 0.25, "c": 0, "d": 1.5}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Subfolders of 1,001 rows, and one row beside them. Each text is in all of them."""
    folder = tmp_path_factory.mktemp("sources")
    for name in "abcde":
        rows = [{"source": name, "id": i, "text": f"page {i} é"} for i in range(1001)]
        write_jsonl(folder / name / "0.jsonl.gz", rows[:600])
        write_parquet(folder / name / "deep/1.parquet", pa.Table.from_pylist(rows[600:]))
    write_jsonl(folder / "b.jsonl", [{"source": ".", "id": 0, "text": "alone"}])
    return folder


def shards(folder):
    return [row for path in sorted(folder.glob("*.jsonl")) for row in read_jsonl(path)]


def copies(rows, source):
    return Counter(row["id"] for row in rows if row["source"] == source)


def adds_up(summary):
    gone = summary.rows_rejected + summary.rows_dropped + summary.rows_held_out
    return summary.rows_in + summary.rows_repeated == summary.rows_out + gone


def test_counts_are_exact_samples_are_even_and_copies_land_independently(sources, out, tmp_path):
    summary = riffle.shuffle(sources, out, repeat=REPEAT, lines_per_shard=700)
    rows = shards(out)
    times = {name: Counter(copies(rows, name).values()) for name in "abcde."}
    assert times == {"a": {3: 1001}, "b": {1: 250}, "c": {}, "d": {1: 500, 2: 501}, "e": {1: 1001}, ".": {1: 1}}
    assert adds_up(summary) and (summary.rows_repeated, summary.rows_dropped) == (2002 + 501, 751 + 1001)
    lines = [line for path in out.glob("*.jsonl") for line in read_lines(path)]
    for name, source in summary.sources.items():
        own = [line for line in lines if json.loads(line)["source"] == name]
        assert (source["rows_out"], source["bytes"]) == (len(own), sum(map(len, own)) + len(own))

    assert stats.kstest(np.array(list(copies(rows, "b"))) / 1001, "uniform").pvalue > 0.001
    places = np.array([at for _, at in sorted((row["id"], at) for at, row in enumerate(rows) if row["source"] == "a")])
    # The middle one of three independent places.
    assert stats.kstest(places[1::3] / len(rows), stats.beta(2, 2).cdf).pvalue > 0.001
    riffle.shuffle(sources, tmp_path / "other", repeat=REPEAT, seed=1)
    assert copies(shards(tmp_path / "other"), "b") != copies(rows, "b")


def test_no_text_is_on_both_sides_and_none_held_out_is_repeated(sources, out, cache):
    done = cli("shuffle", sources, out, "--repeat", "a=3, c=0", "--holdout", 0.1, "--lines-per-shard", 200)
    train, held = shards(out), shards(out / "_holdout")
    expected = {row["text"] for row in riffle.load(sources).holdout(0.1)[1]}
    assert 70 < len(expected) < 130
    assert Counter(row["text"] for row in held) == dict.fromkeys(expected, 5)
    assert Counter(row["text"] for row in train) == {
        f"page {i} é": 6 for i in range(1001) if f"page {i} é" not in expected
    } | {"alone": 1}
    assert f"Held out {len(held)} rows" in done.stdout
    assert (len(riffle.load(out)), len(riffle.load(out / "_holdout"))) == (len(train), len(held))
    assert riffle.verify(out).ok


def test_a_blend_has_the_same_bytes_for_any_workers_and_memory_and_after_an_update(sources, out, tmp_path):
    options = {"repeat": REPEAT | {"e": 20}, "holdout": 0.05, "lines_per_shard": 999}
    assert adds_up(riffle.shuffle(sources, tmp_path / "fresh", **options, workers=1, memory="1MB"))
    riffle.shuffle(sources, out, repeat={"a": 2}, holdout=0.5, lines_per_shard=999)
    with pytest.raises(riffle.RefusedError, match="--repeat: a was 2, now 3"):
        riffle.shuffle(sources, out, **options)
    riffle.shuffle(sources, out, **options, workers=2, update=True)
    assert snapshot(out) == snapshot(tmp_path / "fresh")


def test_repeating_once_is_the_plain_shuffle(sources, out, tmp_path):
    riffle.shuffle(sources, out, repeat="a=1")
    riffle.shuffle(sources, tmp_path / "plain")
    assert snapshot(out) == snapshot(tmp_path / "plain")


def test_holding_out_needs_the_text_and_can_skip_rows_without_it(tmp_path, out):
    source = write_jsonl(tmp_path / "a.jsonl", [{"body": f"page {i}"} if i else {"n": 1.0} for i in range(50)])
    with pytest.raises(riffle.DataError, match="no field 'text'"):
        riffle.shuffle(source, out, holdout=0.5)
    summary = riffle.shuffle(source, out, holdout=0.5, text_field="body", on_error="skip")
    assert adds_up(summary) and (summary.rows_in, summary.rows_rejected) == (50, 1)
    assert len({row["body"] for row in shards(out) + shards(out / "_holdout")}) == 49


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repeat": "A=2"}, "names 'A', but the subfolders .* are 'a', 'b'"),
        *(({"repeat": bad}, "--repeat must be") for bad in ("a", "a=-1", "a=nan", "a=x", "=2", "")),
        ({"repeat": "a=1,a=2"}, "twice"),
        *(({"holdout": bad}, "--holdout must be") for bad in (1, -0.1, float("nan"))),
    ],
)
def test_bad_options_are_refused(sources, out, options, message):
    with pytest.raises(riffle.RefusedError, match=message):
        riffle.shuffle(sources, out, **options)
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repeat": "high=2"}, "the categories are 'High'"),
        ({"tokenize": "megatron"}, "--tokenize needs --tokenizer"),
        ({"normalize": True}, "--normalize needs --dedup"),
        ({"calibrate": True, "thresholds": "x.json"}, "Choose one"),
        ({"calibrate": True, "weight": "words"}, "--weight names 'words'"),
        ({"holdout": 0.1, "columns": "id"}, "Add text to --columns"),
    ],
)
def test_run_refuses_before_any_work(corpus, out, options, message):
    with pytest.raises(riffle.RefusedError, match=message):
        riffle.run(corpus, out, **options)
    assert not out.exists()


def test_run_refuses_a_training_schema_that_would_lack_the_text(tmp_path, out):
    with pytest.raises(riffle.RefusedError, match="keeps the field 'text', not 'body'"):
        riffle.run(write_jsonl(tmp_path / "a.jsonl", [{"body": "a"}]), out, text_field="body", columns="training")
    assert not out.exists()


def test_run_goes_from_raw_files_to_tokens_and_a_new_blend_reuses_the_annotation(corpus, out, tmp_path, cache):
    import tokenizers

    gpt2, texts = hub_tokenizer("openai-community/gpt2"), [row["text"] for row in read_rows(corpus)]
    options = {"dedup": True, "calibrate": True, "holdout": 0.1, "tokenize": "megatron", "tokenizer": gpt2}
    assert riffle.run(corpus, out, **options, repeat="Low=0", dry_run=True).not_yet_planned[-1] == "tokenize"
    first = riffle.run(corpus, out, **options, repeat="High=3,Low=0")
    assert adds_up(first) and first.rows_in == 300
    assert first.stages["dedup"]["rows_dropped"] == len(texts) - len(set(texts)) > 0
    names = {path.name for path in out.iterdir()} - {".riffle", "report.html", "thresholds.json"}
    assert names == {"_dropped", "_holdout", "annotated", "deduped", "holdout_tokens", "quality", "shuffled", "tokens"}
    rows, held = shards(out / "shuffled/blend"), {row["text"] for row in read_rows(out / "_holdout")}
    times = {"High": 3, "Low": 0}
    bucketed = [row for row in read_rows(out / "quality") if row["text"] not in held]
    assert +Counter({r["text"]: times.get(r["quality_category"], 1) for r in bucketed}) == Counter(
        r["text"] for r in rows
    )
    tokenizer = tokenizers.Tokenizer.from_file(str(gpt2))
    expected = [[*tokenizer.encode(row["text"]).ids, 50256] for row in rows]
    assert [list(row["input_ids"]) for row in riffle.load(out / "tokens")] == expected
    assert {tokenizer.decode(row["input_ids"]) for row in riffle.load(out / "holdout_tokens")} == held
    assert riffle.run(corpus, out, **options, repeat="High=3,Low=0").units_run == 0
    assert riffle.run(corpus, out, **options, repeat="High=3,Low=0", dry_run=True).up_to_date
    assert riffle.verify(out).ok and riffle.status(out).complete

    with pytest.raises(riffle.RefusedError, match="--flatten was false"):
        riffle.run(corpus, out, **options, repeat="High=3,Low=0", flatten=True)
    second = riffle.run(corpus, out, **options, repeat="High=2", update=True)
    assert [name for name, stage in second.stages.items() if stage["units_run"]] == ["shuffle", "tokenize"]

    riffle.run(corpus, out, update=True)
    riffle.run(corpus, tmp_path / "plain")
    assert snapshot(out) == snapshot(tmp_path / "plain")


def test_a_subfolder_whose_files_are_not_read_takes_no_weight(tmp_path, out):
    for name in ("kept", "other"):
        write_jsonl(tmp_path / "in" / name / "a.jsonl", [{"text": name}])
    (tmp_path / "in/link").symlink_to("kept")
    for source, name in ((tmp_path / "in/k*/*.jsonl", "other"), (tmp_path / "in", "link")):
        with pytest.raises(riffle.RefusedError, match=name):
            riffle.shuffle(source, out, repeat={name: 3})
