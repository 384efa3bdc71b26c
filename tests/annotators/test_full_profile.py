"""The `full` profile as a whole, from a lock file of local checkpoints, and with the real models if they are cached."""

import json
import random
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from checkpoints import TOPICS, oracle_logits
from helpers import cli, data_files, make_rows, read_jsonl, read_rows, write_jsonl, write_parquet, write_profile

import riffle
from riffle.annotators import pull
from riffle.annotators.base import load_starter
from riffle.annotators.profile import built_in_thresholds, read_profile
from riffle.engine.executors.base import Task, Work
from riffle.engine.executors.local import LocalExecutor
from riffle.engine.machine import Needs
from riffle.engine.options import Options
from riffle.toolkit import annotate_files

COLUMNS = {
    **dict.fromkeys(["TopicClassifier", "FormatClassifier"], pa.int64()),
    **dict.fromkeys(["fineweb_edu_classifier_score", "fasttext_eli5_score", "fasttext_preselect_score"], pa.float32()),
    "jais_token_count": pa.int64(),
}


def test_run_gives_the_toolkits_columns_wherever_the_url_is(local_lock, tmp_path, out):
    rows = make_rows(60, random.Random(1))
    urls = [f"https://example.org/{row['id']}" * (number % 5 > 0) for number, row in enumerate(rows)]
    for number, (row, url) in enumerate(zip(rows, urls, strict=True)):
        row |= [{}, {"meta": {"url": url}}, {"url": url}, {"URL": url}, {"metadata": {"url": url}}][number % 5]
    rows[3]["text"] = ""
    write_jsonl(tmp_path / "in/a.jsonl", rows)
    summary = json.loads(cli("run", tmp_path / "in", out, "--profile", "full", "--dtype", "float32", "--json").stdout)
    assert summary["rows_out"] == 60

    (part,) = data_files(out / "annotated")
    assert [(field.name, field.type) for field in pq.read_schema(part)][-6:] == list(COLUMNS.items())
    found = pa.Table.from_pylist(sorted(read_rows(out / "shuffled"), key=lambda row: row["id"])).to_pydict()
    texts, folder = [row["text"] for row in rows], local_lock.parent
    with_urls = [f"{url}\n\n{text}" for url, text in zip(urls, texts, strict=True)]
    for column, name in [("TopicClassifier", "topic"), ("FormatClassifier", "format")]:
        assert found[column] == oracle_logits(folder / name, with_urls, 8192).argmax(1).tolist()
        assert len(set(found[column])) > 1
    expected = oracle_logits(folder / "edu", texts, 512)[:, 0]
    np.testing.assert_allclose(found["fineweb_edu_classifier_score"], expected, atol=1e-4)
    counter = tokenizers.Tokenizer.from_file(str(folder / "jais/tokenizer.json"))
    assert found["jais_token_count"] == [len(counter.encode(text)) + 1 for text in texts]

    for path in (part, *data_files(out / "quality")):
        assert json.loads(pq.read_schema(path).metadata[b"riffle"])["labels"]["TopicClassifier"] == TOPICS
    for shuffled in summary["stages"]["shuffle"]["categories"].values():
        assert shuffled["labels"]["TopicClassifier"] == TOPICS

    lock = json.loads(local_lock.read_text())
    plan = (out / "annotated/.riffle/plan.json").read_text()
    assert '"--dtype": "float32"' in plan and all(pin["revision"] in plan for pin in lock.values())
    with pytest.raises(riffle.RefusedError, match='--dtype was "float32", now "bfloat16"'):
        riffle.run(tmp_path / "in", out, profile="full", dtype="bfloat16")


def test_annotate_v2_reads_the_url_where_the_toolkit_does(local_lock, corpus, out, monkeypatch):
    monkeypatch.setattr(annotate_files, "launch", lambda call, *_: call.planned)
    planned = annotate_files.annotate_files(corpus, out)
    assert {planned[f"annotator {kind}Classifier"]["template"] for kind in ("Topic", "Format")} == {
        "{meta.url}\n\n{text}"
    }


def test_the_built_in_cuts_are_the_toolkits(shared):
    cuts = json.loads((shared.parent / "reference/thresholds.json").read_text())
    assert {score: list(built_in_thresholds()[score]) for score in cuts} == cuts


def test_slow_work_is_cut_into_units_and_resumes_with_the_first_runs_choices(local_lock, tmp_path, out, monkeypatch):
    rows = make_rows(600, random.Random(2))
    for row in rows:
        row["metadata"] = {"url": f"site{row['id']}.org"}
    write_jsonl(tmp_path / "in/a.jsonl.gz", rows[:300])
    write_parquet(tmp_path / "in/b.parquet", pa.Table.from_pylist(rows[300:]), use_dictionary=False)
    model = local_lock.parent / "topic"
    table = {"kind": "encoder", "column": "p", "model": str(model), "label": "Topic 1", "template": "{url} {text}"}
    profile = write_profile(tmp_path / "profile.toml", table | {"max_tokens": 16})
    with monkeypatch.context() as patch:
        patch.setattr("riffle.annotators.encoder.annotator._OPERATIONS_IN_UNIT", {"cpu": 1, "cuda": 1})
        riffle.annotate(tmp_path / "in", out, profile=profile, dtype="float16")
    assert all(len(data_files(out / name)) > 1 for name in ("a.jsonl.gz", "b.parquet"))
    data_files(out)[1].unlink()
    again = riffle.annotate(tmp_path / "in", out, profile=profile)
    assert (again.units_run, again.dtype) == (1, "float16")
    found = read_rows(out)
    assert [row["id"] for row in found] == list(range(600))
    logits = oracle_logits(model, [f"site{row['id']}.org {row['text']}" for row in rows[::20]], 16)
    expected = np.exp(logits[:, 1]) / np.exp(logits).sum(axis=1)
    np.testing.assert_allclose([row["p"] for row in found[::20]], expected, atol=5e-3)

    write_profile(profile, table | {"template": "{ulr} {text}"})
    with pytest.raises(riffle.RefusedError, match=r"reads \{ulr\}"):
        riffle.annotate(tmp_path / "in", tmp_path / "other", profile=profile)


def two_gpus():
    return "5", "GPU-7"


def report_gpu(advance):
    import os

    return os.environ["CUDA_VISIBLE_DEVICES"]


def test_each_gpu_gets_one_worker():
    work = Work("", [Task("task", 1, report_gpu)] * 2, Needs(new_interpreter=True, gpus=two_gpus))
    with LocalExecutor(Options()) as executor:
        assert sorted(executor.map(work)) == ["5", "GPU-7"]


def test_without_torch_the_extra_is_named(local_lock, corpus, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(riffle.RefusedError, match=r"\[annotate\]"):
        riffle.run(corpus, out, profile="full")
    assert not out.exists()


def test_the_real_models_agree_with_their_published_results(shared, scored_pages):
    if not all(model["present"] for model in pull.list_models()["models"][:3]):
        pytest.skip("needs the real classifiers: run `riffle models pull`")

    topic, form, edu = (own.prepared(folder) for own, folder in read_profile("full", None)[:3])
    texts = ["This is a test sentence.", *(page["text"] for page in scored_pages[:40])]
    (scores,) = load_starter((edu,))(pa.array(texts), {})()
    assert scores[0].as_py() == pytest.approx(0.0796449, abs=1e-4)
    # The published scores and ids were computed in bfloat16, and some of these pages were cut or edited since.
    assert np.median(np.abs(scores.to_numpy()[1:] - [page["score"] for page in scored_pages[:40]])) < 0.03
    pages = [page for page in read_jsonl(shared / "web/dclm-pool.jsonl.zst")[::50] if len(page["text"]) < 3000][:30]
    urls = {"url": [page["meta"]["url"] for page in pages]}
    columns = load_starter((topic, form))(pa.array([page["text"] for page in pages]), urls)()
    for ids, key in zip(columns, ["topic_id", "format_id"], strict=True):
        assert np.mean(ids.to_numpy() == [page["meta"][key] for page in pages]) >= 0.85
    assert topic.labels[12] == "Health"
