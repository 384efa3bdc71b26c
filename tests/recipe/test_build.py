import datetime
import json
import os
import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from helpers import (
    RECIPE,
    RIFFLE,
    cli,
    hub_tokenizer,
    make_rows,
    read_rows,
    snapshot,
    variants,
    wait_until,
    write_bytes,
    write_jsonl,
    write_parquet,
)

import riffle

GPT2 = "openai-community/gpt2"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(*steps, source=(), to="out", update=True, **output):
    recipe = {"source": {"s": {"path": "in", **dict(source)}}, "step": steps, "output": output}
    return riffle.build(recipe, to, update=update)


def rows_of(query, output="out"):
    return [tuple(row.values()) for row in riffle.sql(output, query).to_pylist()]


def data(folder="out/data"):
    return sorted(read_rows(Path(folder)), key=lambda row: row["text"])


@pytest.mark.parametrize("format", variants("jsonl", "parquet"))
def test_real_sources_meet_their_shares_and_open_in_other_tools(shared, format):
    datasets = pytest.importorskip("datasets")
    megatron = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    web, shares = shared / "web", {"dclm": 0.6, "dolma": 0.25, "fineweb": 0.1, "c4": 0.05}
    paths = [web / "dclm-pool.jsonl.zst", web / "dolma", [web / "fineweb", web / "fineweb-2"], web / "c4_demo.jsonl"]
    steps = [
        {"kind": "lite", "column": "edu"},
        {"kind": "keep", "top": 0.8, "by": "edu", "per": "source"},
        {"kind": "dedup"},
    ]
    output = {"tokenizer": hub_tokenizer(GPT2), "shares": shares, "tokens": "5M", "token_files": "megatron"}
    sources = {name: {"path": path} for name, path in zip(shares, paths, strict=True)}
    summary = riffle.build(
        {"source": sources, "step": steps, "output": output | {"holdout": 0.01, "format": format}}, "out"
    )

    rows, tokens = read_rows(Path("out/data")), Counter()
    tokenizer = tokenizers.Tokenizer.from_file(str(hub_tokenizer(GPT2)))
    ids = [[*own.ids, 50256] for own in tokenizer.encode_batch_fast([row["text"] for row in rows])]
    for row, own in zip(rows, ids, strict=True):
        tokens[row["source"]] += len(own)
    assert tokens.total() == summary.tokens == pytest.approx(5e6, rel=0.01)
    assert {name: count / tokens.total() for name, count in tokens.items()} == pytest.approx(shares, rel=0.01)
    prefixes = Path("out/tokens/data_path.txt").read_text().split()[1::2]
    files = list(map(megatron.IndexedDataset, prefixes))
    assert [file[number].tolist() for file in files for number in range(len(file))] == ids

    splits = datasets.load_dataset(os.path.abspath("out"), cache_dir="hf")
    assert list(splits["train"]["text"]) == [row["text"] for row in rows] == list(riffle.load("out")["text"])
    assert len(splits["validation"]) == summary.rows_held_out == len(riffle.load("out/holdout_tokens")) > 0
    assert list(riffle.load("out", split="validation")["text"]) == list(splits["validation"]["text"])
    assert not set(splits["validation"]["text"]) & {row["text"] for row in rows}
    assert duckdb.sql(f"select count(*) from 'out/data/*.{format}'").fetchall() == [(len(rows),)]
    assert len({tuple(row) for row in rows}) == 1 and "common-crawl" in {row["input_source"] for row in rows}
    assert rows_of("select count(*), sum(copies)::int from rows") == [(12_934, len(rows))]
    assert rows_of("select count(*), min(edu) from data") == [(len(rows), min(row["edu"] for row in rows))]
    assert (
        riffle.status("out").complete and riffle.verify("out").ok and str(web) not in Path("out/README.md").read_text()
    )
    assert json.loads(cli("inspect", "out", "-i", 0, "--json").stdout)["text"] == rows[0]["text"]
    assert riffle.count("out").TOTAL == len(rows) == riffle.report("out", "page.html").rows + summary.rows_repeated


@pytest.mark.parametrize("format", variants("parquet", "jsonl"))
def test_the_bytes_are_the_same_at_any_workers_and_memory_and_after_kills(format):
    rng = random.Random(1)
    for number in range(3):
        write_jsonl(Path(f"in/{number}.jsonl"), make_rows(3000, rng, repeats=3))
    Path("r.toml").write_text(f"{RECIPE.replace('50', '700')}format = '{format}'")
    riffle.build("r.toml", "whole", workers=1)
    riffle.build("r.toml", "small", workers=3, memory="1MB", scratch="scratch")
    for phase in ("pass-1", "top-1", "dedup-2", "pass-5", "scatter", "gather"):
        process = subprocess.Popen(
            [*RIFFLE, "build", "r.toml", "out"], start_new_session=True, stdout=subprocess.DEVNULL
        )
        wait_until(lambda: Path("out/.riffle/records", phase).exists() or process.poll() is not None)  # noqa: B023
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert riffle.build("r.toml", "out").units_reused
    assert snapshot(Path("out")) == snapshot(Path("small")) == snapshot(Path("whole"))
    assert not list(Path("out").rglob("spills")) and not list(Path("scratch").iterdir())


def test_ranks_give_the_same_bytes(corpus):
    Path("r.toml").write_text(RECIPE)
    command = [*RIFFLE, "build", "r.toml", "out", "--workers", "1", "--json"]
    variables = (os.environ | {"RANK": rank, "WORLD_SIZE": "2"} for rank in "01")
    ranks = [subprocess.Popen(command, env=own, stdout=subprocess.PIPE) for own in variables]
    printed = [rank.communicate(timeout=120)[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert sum(json.loads(own)["units_run"] for own in printed) == riffle.build("r.toml", "alone").units_run
    assert snapshot(Path("out")) == snapshot(Path("alone"))


def test_a_finished_build_is_left_alone_and_a_lost_shard_is_made_again(corpus):
    Path("r.toml").write_text(RECIPE)
    assert riffle.build("r.toml", "out", dry_run=True).units_to_run == 1 and not Path("out").exists()
    riffle.build("r.toml", "out")
    before = snapshot(Path("out"))
    assert riffle.build("r.toml", "out").units_run == 0 and riffle.build("r.toml", "out", dry_run=True).up_to_date
    Path("out/data/part-000000.jsonl").unlink()
    assert not riffle.status("out").complete
    assert riffle.build("r.toml", "out", dry_run=True).next_phase == "build: pass-1"
    riffle.build("r.toml", "out")
    assert snapshot(Path("out")) == before
    Path("r.toml").write_text(RECIPE.replace("0.8", "0.7"))
    with pytest.raises(riffle.RefusedError, match=r"step keep: top was 0\.8, now 0\.7"):
        riffle.build("r.toml", "out")


def test_a_damaged_spill_or_file_of_values_is_made_again(corpus, monkeypatch, in_this_process):
    Path("r.toml").write_text(RECIPE)
    riffle.build("r.toml", "whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("riffle.recipe.shards._Scatter.__call__", lambda *_: 1 / 0)
        riffle.build("r.toml", "out")
    for path in [
        max(Path("out/.riffle/spills").glob("*.rows"), key=os.path.getsize),
        *Path("out/.riffle/values").iterdir(),
    ]:
        damaged = bytearray(path.read_bytes())
        damaged[len(damaged) * 3 // 4] ^= 1
        path.write_bytes(damaged)
    riffle.build("r.toml", "out")
    assert snapshot(Path("out")) == snapshot(Path("whole"))


def test_a_python_step_reads_columns_gives_several_and_rewrites_the_text_once():
    write_jsonl(Path("in/a.jsonl"), [{"text": f"page {n} of ann@x.org", "meta": {"year": 2000 + n}} for n in range(6)])
    Path("word.txt").write_text("EMAIL")
    Path("own_steps.py").write_text(
        "def mask(texts, meta_year, source):\n"
        "    open('calls', 'a').write('x' * len(texts))\n"
        "    word = open('word.txt').read()\n"
        "    return {'text': [t.replace('ann@x.org', word) for t in texts], 'age': [2010 - y for y in meta_year]}\n"
    )
    step = {"kind": "python", "function": "own_steps:mask", "reads": ["meta.year", "source"], "column": ["text", "age"]}
    build({"kind": "keep", "where": "meta.year > 2001"}, step, {"kind": "keep", "where": "age > 5"})
    assert [(row["text"], row["age"]) for row in data()] == [(f"page {n} of EMAIL", 10 - n) for n in (2, 3, 4)]
    build(step)
    assert len(data()) == len(Path("calls").read_text()) == 6
    assert rows_of("select count(*) from rows where excerpt like '%@%'") == [(0,)]
    Path("word.txt").write_text("HIDDEN")
    with pytest.raises(riffle.RefusedError, match=r"word\.txt, which a function read, changed"):
        build(step, update=False)
    build(step)
    assert data()[0]["text"] == "page 0 of HIDDEN"


def test_a_column_that_models_with_different_thresholds_fill_is_stored_with_none():
    write_jsonl(Path("in/a.jsonl"), [{"text": "a page", "n": n} for n in range(2)])
    Path("lengths.py").write_text("def of(texts):\n    return [float(len(text)) for text in texts]\n")

    def thresholds(*starts):
        step = {"kind": "python", "function": "lengths:of", "column": "score"}
        own = [{"only": f"n = {n}", "thresholds": list(range(first, first + 19))} for n, first in enumerate(starts)]
        return build(*(step | keys for keys in own))["thresholds"]

    assert list(thresholds(1, 1)["score"]) == list(range(1, 20))
    assert thresholds(1, 5) == {}


def test_fields_that_riffle_adds_are_kept_under_other_names():
    write_jsonl(
        Path("in/a.jsonl"), [{"body": {"content": "a b", "n": 1}, "text": "t", "Source": "x", "words": 9, "file": "f"}]
    )
    build({"kind": "lite", "column": "words", "output": "words"}, source={"text_field": "body.content"})
    own = {"input_text": "t", "input_Source": "x", "input_words": 9, "input_file": "f"}
    assert data() == [{"text": "a b", "body": {"n": 1}, **own, "source": "s", "words": 2}]
    shutil.rmtree("in")
    write_jsonl(Path("in/a.jsonl"), [{"text": "a", "source": "x", "input_source": "y"}])
    build()
    assert data() == [{"text": "a", "input_input_source": "x", "input_source": "y", "source": "s"}]


def test_parquet_keeps_its_types_and_fields_that_disagree_become_text():
    when = datetime.datetime(2020, 1, 2, 3, 4, 5, 6000)
    typed = {"when": pa.array([when], pa.timestamp("ms")), "raw": [b"\xff"], "small": pa.array([1], pa.int8())}
    typed |= {"kind": pa.array(["x"]).dictionary_encode(), "big": [2**60 + 1], "id": [7], "tags": [["a"]]}
    write_parquet(Path("in/a.parquet"), {"text": ["a"], **typed})
    write_jsonl(Path("in/b.jsonl"), [{"text": "b", "kind": "y", "big": 0.5, "id": "seven", "tags": ["b", None]}])
    build(format="parquet")
    schema, (first, second) = pq.read_schema("out/data/part-000000.parquet"), data()
    assert [schema.field(name).type for name in ("when", "raw", "small")] == [
        pa.timestamp("ms"),
        pa.binary(),
        pa.int8(),
    ]
    assert (first["when"], first["raw"], first["kind"], second["kind"], second["tags"]) == (
        when,
        b"\xff",
        "x",
        "y",
        ["b", None],
    )
    assert [[json.loads(row["big"]), row["id"]] for row in (first, second)] == [
        [2**60 + 1, "7"],
        [0.5, "seven"],
    ]
    build()
    assert [row["id"] for row in data()] == ["7", "seven"] and not list(Path("out").rglob("part-*.parquet"))[1:]
    assert rows_of("select small, tags from data order by text") == [(1, ["a"]), (None, ["b", None])]


def test_apart_gives_each_group_its_folder_and_token_files():
    groups = ["en", "../up", "", "_holdout", None]
    write_jsonl(Path("in/a.jsonl"), [{"text": f"page {n}", "lang": groups[n % 5]} for n in range(200)])
    build(group="lang", apart=True, holdout=0.2, tokenizer=hub_tokenizer(GPT2), token_files="megatron")
    folders = sorted(path.name for path in Path("out/data").iterdir())
    assert sorted(str(own["lang"]) for name in folders for own in data(f"out/data/{name}")[:1]) == sorted(
        map(str, groups)
    )
    for name in folders:
        assert len({row["lang"] for row in (*data(f"out/data/{name}"), *data(f"out/_holdout/{name}"))}) == 1
        assert len(riffle.load(f"out/tokens/{name}")) == len(data(f"out/data/{name}"))
        assert f"/tokens/{name}/part" in Path(f"out/tokens/{name}/data_path.txt").read_text()
    assert len(riffle.load("out")) == len(data())
    build()
    assert sorted(path.name for path in Path("out").iterdir()) == [".riffle", "README.md", "data", "report.html"]


def test_a_larger_share_holds_the_smaller_and_a_group_left_out_gives_no_holdout():
    rows = [{"text": f"page {n}", "lang": "ab"[n % 2]} for n in range(1000)]
    write_jsonl(Path("in/a.jsonl"), rows)
    drawn = []
    for share in (0.3, 0.5):
        build(group="lang", repeat={"a": share, "b": 0}, holdout=0.1)
        drawn.append({row["text"] for row in data()})
    assert drawn[0] < drawn[1] and {row["lang"] for row in data("out/_holdout")} == {"a"}
    write_jsonl(Path("in/a.jsonl"), rows[1:])
    build(group="lang", repeat={"a": 0.5, "b": 0}, holdout=0.1)
    assert len(drawn[1] ^ {row["text"] for row in data()}) <= 2


def test_a_row_has_its_record_number_past_bad_and_blank_lines_and_a_repeat_names_its_first():
    write_bytes(Path("in/a.jsonl"), b'{"text":"x"}\n\nnope\n{"text":null}\n{"text":"y","url":"u"}\n')
    write_bytes(Path("in/b.csv"), b"text,n\nz,1\ny,2\n")
    with pytest.raises(riffle.DataError, match=r"(?s)a\.jsonl, line 3.*`on_error`"):
        build({"kind": "dedup"})
    summary = build({"kind": "dedup"}, source={"on_error": "skip"}, update=False)
    assert (summary.rows_in, summary.rows_rejected, len(read_rows(Path("out/_rejected")))) == (6, 2, 2)
    assert rows_of("select file, row, reason, detail, url, bytes from rows order by all") == [
        ("a.jsonl", 0, None, None, None, 1),
        ("a.jsonl", 3, None, None, "u", 1),
        ("b.csv", 0, None, None, None, 1),
        ("b.csv", 1, "repeat", "s/a.jsonl, row 3", None, 1),
    ]
    with pytest.raises(riffle.RefusedError, match="was skip, now fail"):
        build({"kind": "dedup"}, update=False)


def test_a_build_that_drops_every_row_still_explains_itself(corpus):
    summary = build({"kind": "keep", "where": "false"}, {"kind": "dedup"}, {"kind": "lite", "column": "edu"})
    assert (summary.rows_out, rows_of("select count(*), max(edu) from rows")) == (0, [(300, None)])
    assert rows_of("select count(*) from data") == [(0,)] and riffle.verify("out").ok


def test_an_edited_card_is_never_replaced(corpus):
    build()
    Path("out/README.md").write_text(edited := Path("out/README.md").read_text() + "\nOur licence.\n")
    build()
    with pytest.raises(riffle.RefusedError, match=r"README\.md is not as riffle wrote it"):
        build(seed=1)
    assert Path("out/README.md").read_text() == edited and riffle.verify("out").ok


def test_annotate_computes_only_the_new_rows_of_a_changed_file():
    Path("counting.py").write_text("def f(texts):\n    open('calls', 'a').write('x' * len(texts))\n    return texts\n")
    Path("p.toml").write_text('[[annotator]]\nkind = "python"\ncolumn = "copy"\nfunction = "counting:f"\n')
    for rows in (range(5, 50), range(60)):
        write_jsonl(Path("in/a.jsonl"), [{"text": str(number)} for number in rows])
        time.sleep(0.01)
        riffle.annotate("in", "out", profile="p.toml", update=True)
    assert len(Path("calls").read_text()) == 60 and all(row["copy"] == row["text"] for row in read_rows(Path("out")))


def test_top_tells_large_integers_and_dates_apart_and_select_gives_numbers():
    write_jsonl(
        Path("in/a.jsonl"), [{"text": str(n), "ns": 17 * 10**17 + n, "day": f"2024-01-1{n}"} for n in range(10)]
    )
    chosen = {"kind": "select", "columns": {"text": "text", "list": "[0.5, 1.1]", "twice": "2 * text::int"}}
    for by in ("ns", "day::date"):
        build({"kind": "keep", "top": 0.3, "by": by}, chosen, {"kind": "keep", "where": "twice > 14"})
        assert [(row["text"], row["list"]) for row in data()] == [(text, [0.5, 1.1]) for text in "89"]
    assert rows_of("select twice from rows where dropped_by = 'keep_2'") == [(14,)]


def test_what_a_function_reads_of_a_row_does_not_depend_on_its_neighbours_or_its_folder():
    Path("seeing.py").write_text(
        "def f(texts, v):\n    open('calls', 'a').write('x' * len(v))\n    return list(map(repr, v))\n"
    )
    step, rows = {"kind": "python", "function": "seeing:f", "reads": "v", "column": "seen"}, []
    for value in ({"x": 7}, {"x": 1.5, "y": 1}):
        write_jsonl(Path("in/deep/a.jsonl"), rows := [*rows, {"text": str(len(rows)), "v": value}])
        build(step, source={"path": "in/deep"})
    build(step)
    assert [row["seen"] for row in data()] == [repr(row["v"]) for row in rows] and Path("calls").read_text() == "xx"


def test_a_build_runs_after_a_refused_one_in_the_same_process():
    write_bytes(Path("in/a.csv"), b"text,score\na,10\nb,\n")
    script = """if True:
        import gc, os, riffle
        for where in ("score > 9.5", "try_cast(score AS DOUBLE) > 9.5"):
            gc.disable()
            os.register_at_fork(after_in_child=gc.enable)
            try:
                recipe = {"source": {"s": {"path": "in"}}, "step": [{"kind": "keep", "where": where}]}
                print(riffle.build(recipe, "out").rows_out)
            except riffle.RefusedError:
                print("refused")
    """
    assert subprocess.check_output([RIFFLE[0], "-c", script], text=True).split() == ["refused", "1"]
