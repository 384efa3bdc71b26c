import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import data_files, read_rows, write_jsonl, write_parquet, write_profile

import riffle
from riffle.annotators.profile import built_in_thresholds

EDU, ELI5, PRESELECT = "fineweb_edu_classifier_score", "fasttext_eli5_score", "fasttext_preselect_score"
CATEGORY = ["Low"] * 7 + ["Medium-Low"] * 5 + ["Medium"] * 6 + ["Medium-High", "High"]


def by_hand(score, cuts):
    return 0 if score is None else sum(score > cut for cut in cuts)


def thresholds_file(folder, **cuts):
    (folder / "cuts.json").write_text(json.dumps(cuts))
    return folder / "cuts.json"


def test_the_built_in_thresholds_are_the_toolkits(shared):
    for score, cuts in json.loads((shared.parent / "reference/thresholds.json").read_text()).items():
        assert list(built_in_thresholds()[score]) == cuts


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_the_rule_holds_at_and_beside_every_cut(tmp_path, out, kind):
    cuts = {score: built_in_thresholds()[score] for score in (EDU, ELI5, PRESELECT)}
    rng, columns = np.random.default_rng(0), {}
    for score, own in cuts.items():
        exact = np.array(own, kind)
        near = [*exact, *np.nextafter(exact, kind(9)), *np.nextafter(exact, kind(-9)), math.nan, -math.inf, math.inf]
        columns[score] = pa.array(rng.choice(near, 5000).astype(kind), mask=rng.random(5000) < 0.5)
    summary = riffle.bucket(write_parquet(tmp_path / "a.parquet", columns), out)
    assert sum(summary.categories.values()) == summary.rows_out == 5000
    for category in summary.categories:
        rows = read_rows(out / category)
        assert len(rows) == summary.categories[category] > 0
        for row in rows:
            buckets = {f"bucket_{score[:-6]}": by_hand(row[score], own) for score, own in cuts.items()}
            assert list(row) == [*cuts, *buckets, "final_bucket", "quality_category"]
            assert buckets.items() <= row.items()
            is_scored = any(row[score] is not None and not math.isnan(row[score]) for score in cuts)
            assert row["final_bucket"] == (max(buckets.values()) if is_scored else None)
            assert row["quality_category"] == (CATEGORY[row["final_bucket"]] if is_scored else "Unscored") == category


def test_given_cuts_come_before_stored_ones_and_those_before_built_in_ones(corpus, tmp_path):
    low, high = list(range(-30, -11)), list(range(11, 30))
    profile = write_profile(tmp_path / "p.toml", {"kind": "lite", "column": "lite_edu_score", "thresholds": low})
    riffle.annotate(corpus, tmp_path / "annotated", profile=profile)
    stored = riffle.bucket(tmp_path / "annotated", tmp_path / "stored").categories
    assert (stored["High"], stored["Unscored"]) == (294, 6)
    given = thresholds_file(tmp_path, lite_edu_score=high)
    assert riffle.bucket(tmp_path / "annotated", tmp_path / "given", thresholds=given).categories["Low"] == 294

    riffle.annotate(corpus, tmp_path / "both/a", profile=profile)
    riffle.annotate(corpus, tmp_path / "both/b")
    with pytest.raises(riffle.RefusedError, match="different thresholds"):
        riffle.bucket(tmp_path / "both", tmp_path / "mixed")


def test_the_training_schema_is_the_toolkits(tmp_path, out):
    write_jsonl(tmp_path / "in/a.jsonl", [{"text": "a", EDU: 3, "meta": {"lang": "en", "token_count": 4}, "other": 1}])
    write_parquet(tmp_path / "in/b.parquet", {"text": ["b"], EDU: [3.0], "subset": ["web"], "meta.lang": ["de"]})
    riffle.bucket(tmp_path / "in", out, columns="training")
    expected = {
        **dict.fromkeys(["text", "subset"], pa.string()),
        **dict.fromkeys(["FormatClassifier", "TopicClassifier"], pa.int64()),
        **dict.fromkeys([EDU, ELI5, PRESELECT], pa.float64()),
        **dict.fromkeys(["jais_token_count", "meta.token_count"], pa.int64()),
        "meta.lang": pa.string(),
        "meta.lang_score": pa.float64(),
        **dict.fromkeys([*(f"bucket_{score[:-6]}" for score in (EDU, ELI5, PRESELECT)), "final_bucket"], pa.int32()),
        "quality_category": pa.string(),
    }
    assert [pq.read_schema(file) for file in data_files(out)] == [pa.schema(expected)] * 2
    found = {
        (row["subset"], row["meta.lang"], row["meta.token_count"], row["bucket_fasttext_eli5"])
        for row in read_rows(out)
    }
    assert found == {("unknown", "en", 4, 0), ("web", "de", None, 0)}


def test_named_columns_are_kept_in_that_order(tmp_path, out):
    source = write_parquet(tmp_path / "a.parquet", {"text": ["a"], "id": [1], EDU: [3.0], "final_bucket": [0]})
    riffle.bucket(source, out, columns="id,text")
    assert read_rows(out) == [
        {"id": 1, "text": "a", f"bucket_{EDU[:-6]}": 19, "final_bucket": 19, "quality_category": "High"}
    ]
    with pytest.raises(riffle.RefusedError, match="'txet', which no input file has"):
        riffle.bucket(source, out, columns="txet")
    with pytest.raises(riffle.RefusedError, match="already has a field 'final_bucket'"):
        riffle.bucket(source, out)


def test_input_without_scores_is_refused_rather_than_called_low(corpus, tmp_path, out):
    with pytest.raises(riffle.RefusedError, match="no quality score"):
        riffle.bucket(corpus, out)
    write_parquet(tmp_path / "some/a.parquet", {EDU: [1.0]})
    with pytest.raises(riffle.RefusedError, match="has cuts for 'typo_score'"):
        riffle.bucket(tmp_path / "some", out, thresholds=thresholds_file(tmp_path, typo_score=list(range(19))))
    write_parquet(tmp_path / "some/b.parquet", {"text": ["a"]})
    with pytest.raises(riffle.RefusedError, match=r"b\.parquet has none of the scores"):
        riffle.bucket(tmp_path / "some", out)


def test_a_score_that_is_not_a_number_is_named(tmp_path, out):
    with pytest.raises(riffle.DataError, match=f"line 2: '{EDU}' is not a number"):
        riffle.bucket(write_jsonl(tmp_path / "a.jsonl", [{EDU: 1}, {EDU: "high"}]), out)


def test_jsonl_without_scores_is_an_error_rather_than_low(tmp_path, out):
    write_jsonl(tmp_path / "in/a.jsonl", [{EDU: 1}])
    write_jsonl(tmp_path / "in/b.jsonl", [{"text": "a"}])
    with pytest.raises(riffle.DataError, match=r"b\.jsonl has none of the scores"):
        riffle.bucket(tmp_path / "in", out)


def test_a_nested_score_and_a_late_column_work_through_run(tmp_path, out):
    source = write_jsonl(
        tmp_path / "a.jsonl", [{"text": " " * 999, "m": {"q": 0}}] * 99 + [{"text": "", "m": {"q": 99}, "url": "u"}]
    )
    riffle.run(source, out, thresholds=thresholds_file(tmp_path, **{"m.q": list(range(19))}), columns="url")
    assert [row["url"] for row in read_rows(out / "shuffled/High")] == ["u"]
