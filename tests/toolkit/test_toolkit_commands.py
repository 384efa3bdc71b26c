"""classify, count_docs, the shuffle and salvage_parquet through their flags, on Parquet as the toolkit writes it."""

import gc
import json
import os
import shutil
import signal
from importlib import import_module

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import data_files, read_lines, read_rows, snapshot, write_bytes, write_jsonl, write_parquet

import riffle
from riffle.toolkit.annotate_files import annotate_files

EDU, ELI5, PRESELECT = "fineweb_edu_classifier_score", "fasttext_eli5_score", "fasttext_preselect_score"
FIRST, SECOND = "shuffle.shuffle_1stpass", "shuffle.shuffle_2ndpass"


@pytest.fixture
def run(capsys):
    def run(module, *words, status=0):
        assert import_module(module).main(list(map(str, words))) == status, capsys.readouterr().err
        return capsys.readouterr()

    handler, thresholds = signal.getsignal(signal.SIGTERM), gc.get_threshold()
    yield run
    signal.signal(signal.SIGTERM, handler)
    gc.set_threshold(*thresholds)


def write_scored(path, edu, eli5=None, **others):
    scores = {EDU: edu, ELI5: eli5 or [None] * len(edu), PRESELECT: [None] * len(edu)}
    table = {name: pa.array(values, pa.float32()) for name, values in scores.items()}
    write_parquet(path, {"text": [f"{path.stem} {i}" for i in range(len(edu))], **table, **others}, compression="zstd")


def categories(folder):
    return {row["text"]: row["quality_category"] for row in read_rows(folder)}


def test_classify_writes_the_training_schema_by_the_three_scores_alone(run, tmp_path, out):
    others = {"meta": [{"lang": "en", "token_count": 4}] * 4, "lite_edu_score": [9.0] * 4, "final_bucket": [1] * 4}
    write_scored(tmp_path / "in/deep/a.parquet", [2.4375, 2.5, None, 0.0], [None, None, None, 0.9], **others)
    write_jsonl(tmp_path / "in/notes.jsonl", [{"text": "not Parquet"}])
    run("annotate.classify", tmp_path / "in", out)
    assert categories(out) == {"a 0": "Medium-High", "a 1": "High", "a 2": "Unscored", "a 3": "High"}
    assert len(list(out.glob("*/part-*.parquet"))) == len(data_files(out)) == 3
    assert list(read_rows(out / "Medium-High")[0].items()) == [
        *{"text": "a 0", "subset": "unknown", "FormatClassifier": None, "TopicClassifier": None}.items(),
        *{EDU: 2.4375, ELI5: None, PRESELECT: None, "jais_token_count": None}.items(),
        *{"meta.token_count": 4, "meta.lang": "en", "meta.lang_score": None}.items(),
        *{"bucket_fineweb_edu_classifier": 18, "bucket_fasttext_eli5": 0, "bucket_fasttext_preselect": 0}.items(),
        *{"final_bucket": 18, "quality_category": "Medium-High"}.items(),
    ]


def test_classify_refuses_a_file_without_its_text_or_any_score(run, tmp_path, out):
    for columns, named in (
        ({"content": ["a"], EDU: [1.0]}, "no column 'text'"),
        ({"text": ["a"]}, "none of the scores"),
    ):
        write_parquet(tmp_path / "in/a.parquet", columns)
        assert named in run("annotate.classify", tmp_path / "in", out, status=2).err
    write_parquet(tmp_path / "in/a.parquet", {"text": ["a"], ELI5: [0.0]})
    assert f"{EDU!r} is absent" in run("annotate.classify", tmp_path / "in", out).err
    write_parquet(tmp_path / "other/a.parquet", {"text": ["b"], ELI5: [0.0]})
    assert "a.parquet changed" in run("annotate.classify", tmp_path / "other", out, status=2).err
    assert categories(out) == {"a": "Low"}


def test_classify_follows_new_files_and_breaks_but_deletes_no_other_inputs_rows(run, tmp_path, out):
    command = "annotate.classify", tmp_path / "in", out
    write_scored(tmp_path / "in/a.parquet", [12.0])
    run(*command)
    write_scored(tmp_path / "in/b.parquet", [7.5])
    assert json.loads(run(*command, "--json").out)["units_run"] == 1
    for name in ("fineweb_edu_classifier", "fasttext_eli5", "fasttext_preselect"):
        assert f"breaks_{name}.json" in run(*command, "--breaks-dir", tmp_path, status=2).err
        (tmp_path / f"breaks_{name}.json").write_text(json.dumps(list(range(1, 20))))
    run(*command, "--breaks-dir", tmp_path)
    assert categories(out) == {"a 0": "Medium-Low", "b 0": "Medium-Low"}
    (tmp_path / "in/a.parquet").unlink()
    assert "a.parquet is gone" in run(*command, status=2).err and len(read_rows(out)) == 2
    run(*command, "--update")
    assert categories(out) == {"b 0": "High"}
    assert "inside the input" in run("annotate.classify", tmp_path / "in", tmp_path / "in/out", status=2).err


def test_count_docs_counts_parquet_in_subfolders_and_never_takes_damage_for_zero(run, out):
    for name, rows in {"b/x.parquet": 2, "b/deep/y.parquet": 3, "a/x.parquet": 1, "top.parquet": 7}.items():
        write_scored(out / name, [0.0] * rows)
    write_jsonl(out / "c/x.jsonl", [{}])
    for _ in range(2):
        assert run("annotate.count_docs", out).out == "a\t1\nb\t5\nc\t0\nTOTAL\t6\n"
    counts = {"per_subdir": {"a": 1, "b": 5, "c": 0}, "TOTAL": 6}
    assert json.loads((out / "document_counts.json").read_text()) == counts
    write_bytes(out / "c/empty.parquet", b"")
    failed = run("annotate.count_docs", out, status=1)
    assert "empty.parquet" in failed.err and not failed.out


def test_no_step_loses_the_parquet_under_hidden_names_or_reads_it_twice(run, tmp_path, out):
    source = tmp_path / "in"
    for name in ("web/a", "web/.new/b", ".old/c", ".store/d", ".riffle/no", "web/._no", ".old/_holdout/no"):
        write_scored(source / f"{name}.parquet", [3.0])
    (source / "web/d.parquet").symlink_to("../.store/d.parquet")
    (source / ".latest").symlink_to("web")
    assert "2 of the files read have a hidden name" in run("annotate.classify", source, out).err
    assert run("annotate.count_docs", source).out == ".old\t1\nweb\t3\nTOTAL\t4\n"
    run(FIRST, tmp_path / "base", source, 16)
    run(*second(tmp_path / "base"))
    for folder in (out, tmp_path / "base/_jsonl"):
        assert sorted(row["text"] for row in read_rows(folder)) == ["a 0", "b 0", "c 0", "d 0"]


def test_annotate_v2_has_the_update_that_its_refusals_name(run, tmp_path, out, monkeypatch):
    monkeypatch.setitem(annotate_files.__kwdefaults__, "profile", "lite")
    write_jsonl(tmp_path / "in/a.jsonl", [{"text": "three short words", "title": "one"}])
    command = "annotate.annotate_v2", "--input-dir", tmp_path / "in", "--output-dir", out
    run(*command, "--batch-size", 8, "--compression", "none", "--memory-efficient-attention")
    assert "Pass --update" in run(*command, "--text-field", "title", status=2).err
    run(*command, "--text-field", "title", "--update")
    assert [row["word_count"] for row in read_rows(out)] == [1]


@pytest.fixture
def high(tmp_path, monkeypatch):
    monkeypatch.setattr("riffle.steps.shuffle.plan._SMALLEST_UNIT_BYTES", 1)
    monkeypatch.setattr("riffle.steps.shuffle.plan._SMALLEST_READ_BYTES", 1)
    for name in "abc":
        write_scored(tmp_path / f"High/part-{name}.parquet", [3.0] * 100)
    return tmp_path / "High"


def lines(folder):
    return [line for path in data_files(folder) for line in read_lines(path)]


def second(base, *words):
    return SECOND, "--base", base, "--num-piles", 16, "--lines-per-shard", 70, *words


def test_the_two_passes_give_riffles_order_at_any_world_size_and_without_the_input(run, high, out, monkeypatch):
    riffle.shuffle(high, out.with_name("native"), seed=7)
    unused = "--batch-size", 65536, "--buffer-mb", 32, "--pile-compression", "lz4"
    for world, command in [(3, (f"{FIRST}_large_strings", out, high, 16, *unused)), (2, second(out))]:
        for rank in reversed(range(world)):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", str(world))
            run(*command, "--seed", 7)
        shutil.rmtree(high, ignore_errors=True)
    shards = {path.name: len(read_lines(path)) for path in data_files(out / "_jsonl")}
    assert shards == {f"part-00000-00000{number}.jsonl": rows for number, rows in enumerate([70] * 4 + [20])}
    assert lines(out / "_jsonl") == lines(out.with_name("native"))
    assert riffle.verify(out / "_jsonl").ok and riffle.status(out / "_piles").complete


def test_the_seed_of_either_pass_changes_the_order_and_nothing_else(run, high, out):
    orders = []
    for seeds in [(42, 42), (42, 1), (42, 2), (1, 2), (42, 1)]:
        run(FIRST, out, high, 16, "--seed", seeds[0])
        run(*second(out, "--seed", seeds[1]))
        orders.append(tuple(lines(out / "_jsonl")))
    assert len(set(orders)) == 4 and orders[1] == orders[4]
    assert all(sorted(order) == sorted(orders[0]) for order in orders) and len(set(orders[0])) == 300


def test_pass_2_refuses_until_pass_1_is_complete_and_whole(run, high, out):
    assert "no record of pass 1" in run(*second(out), status=2).err
    write_bytes(high / "cut.parquet", b"PAR1")
    run(FIRST, out, high, 16, status=1)
    assert "is not complete" in run(*second(out), status=2).err
    (high / "cut.parquet").unlink()
    run(FIRST, out, high, 16)
    assert "pass 1 of" in run(SECOND, "--base", out, "--num-piles", 8, status=2).err
    assert "--num-piles is 4096" in run(SECOND, "--base", out, status=2).err
    _, pile, _ = data_files(out / "_piles")
    os.truncate(pile, 10)
    assert f"{pile} is missing or cut" in run(*second(out), status=2).err
    assert not (out / "_jsonl").exists()
    assert json.loads(run(FIRST, out, high, 16, "--json").out)["units_run"] == 1
    run(*second(out))
    assert len(lines(out / "_jsonl")) == 300


@pytest.mark.parametrize("seed", [42, 1])
def test_a_damaged_pile_is_named_and_its_remedy_works(run, high, out, seed):
    run(FIRST, out, high, 16)
    pile = data_files(out / "_piles")[0]
    pile.write_bytes(pile.read_bytes().replace(b"part-a 50", b"part-X 50"))
    assert f"{pile} is damaged" in run(*second(out, "--seed", seed), status=1).err
    pile.unlink()
    run(FIRST, out, high, 16)
    run(*second(out, "--seed", seed))
    assert sorted(row["text"] for row in read_rows(out / "_jsonl")) == sorted(row["text"] for row in read_rows(high))


@pytest.mark.parametrize("seed", [42, 1])
def test_numbers_that_json_lacks_are_counted_once(run, high, out, seed):
    write_scored(high / "part-0.parquet", [float("nan"), float("inf")])
    run(FIRST, out, high, 16)
    assert json.loads(run(*second(out, "--seed", seed, "--json")).out)["repairs"] == {"non_finite_numbers": 2}


def test_an_input_without_rows_gives_no_shards(run, tmp_path, out):
    write_scored(tmp_path / "in/a.parquet", [])
    run(FIRST, out, tmp_path / "in", 16)
    assert "0 rows" in run(*second(out, "--seed", 1)).out and not snapshot(out / "_jsonl")


def test_ranks_that_cannot_be_told_are_refused(run, high, out, monkeypatch):
    for name, value in {"ID": 3, "COUNT": 3, "MIN": 1, "MAX": 7, "STEP": 1}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    assert "sparse" in run(FIRST, out, high, 16, status=2).err
    monkeypatch.setenv("RANK", "0")
    assert "WORLD_SIZE" in run("annotate.annotate_v2", "--input-dir", high, "--output-dir", out, status=2).err


def test_salvage_parquet_takes_the_toolkits_flags(run, tmp_path):
    table = {"id": [0, 1], "text": ["sound", "broken"]}
    path = write_parquet(tmp_path / "a.parquet", table, row_group_size=1, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(b"broken", b"brXken"))
    command = "shuffle.salvage_parquet", path
    assert "Row group 1, row 1: DAMAGED" in run(*command, status=1).out
    assert "  id: OK" not in run(*command, "--salvage-output", tmp_path / "nulls").out
    told = run(*command, "--batch-size", 1024, "--verbose", status=1).out
    assert "row 0: OK\n  id: OK\n  text: OK\nRow group 1, row 1: DAMAGED\n  id: OK\n  text, row 1: " in told
    run(*command, "--salvage-output", tmp_path / "rows", "--no-drop-bad-columns")
    run(*command, "--salvage-output", tmp_path / "rows", status=2)
    assert [pq.read_table(tmp_path / n)["text"].to_pylist() for n in ("nulls", "rows")] == [["sound", None], ["sound"]]
