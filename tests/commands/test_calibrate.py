import json

import numpy as np
import pyarrow as pa
import pytest
from helpers import cli, read_rows, write_parquet

import riffle


@pytest.mark.parametrize("weight", ["rows", "words"])
def test_thresholds_equal_numpys_for_any_workers(tmp_path, weight):
    rng = np.random.default_rng(0)
    scores, words, missing = rng.normal(size=30_011), rng.integers(0, 900, 30_011), rng.random(30_011) < 0.1
    table = pa.table({"lite_edu_score": pa.array(scores, mask=missing), "words": words, "language_score": scores})
    for index in range(4):
        write_parquet(tmp_path / f"in/{index}.parquet", table.slice(index * 8000, 8000))
    for workers in (1, 3):
        riffle.calibrate(tmp_path / "in", tmp_path / "cuts.json", weight=weight, workers=workers)
    weights = words[~missing] if weight == "words" else None
    expected = np.quantile(scores[~missing], np.arange(1, 20) / 20, weights=weights, method="inverted_cdf")
    assert json.loads((tmp_path / "cuts.json").read_text()) == {"lite_edu_score": expected.tolist()}


def test_calibrated_cuts_put_a_twentieth_of_real_pages_in_each_bucket(shared, tmp_path, out):
    cli("annotate", shared / "web", tmp_path / "annotated")
    cli("calibrate", tmp_path / "annotated", tmp_path / "cuts.json")
    cli("bucket", tmp_path / "annotated", out, "--thresholds", tmp_path / "cuts.json")
    buckets = [row["final_bucket"] for row in read_rows(out) if row["quality_category"] != "Unscored"]
    shares = np.bincount(buckets) / len(buckets)
    assert shares == pytest.approx([0.05] * 20, abs=0.002)


def test_tied_scores_give_cuts_that_bucket_accepts(tmp_path, out):
    source = write_parquet(tmp_path / "a.parquet", {"stars": [0] * 90 + [5] * 10})
    riffle.calibrate(source, tmp_path / "cuts.json", scores="stars")
    riffle.bucket(source, out, thresholds=tmp_path / "cuts.json")
    assert {(row["stars"], row["final_bucket"]) for row in read_rows(out)} == {(0, 0), (5, 18)}


def test_refusals(tmp_path):
    source = write_parquet(tmp_path / "in/a.parquet", {"lite_edu_score": [1.0, 2.0], "n": [1, None]})
    with pytest.raises(riffle.RefusedError, match="--weight names 'words'"):
        riffle.calibrate(source, tmp_path / "cuts.json", weight="words")
    with pytest.raises(riffle.DataError, match="row 2: the weight 'n' is missing"):
        riffle.calibrate(source, tmp_path / "cuts.json", weight="n")
    with pytest.raises(riffle.RefusedError, match="inside the input"):
        riffle.calibrate(source.parent, source.with_name("cuts.json"))
    (tmp_path / "cuts.json").write_text("mine")
    with pytest.raises(riffle.RefusedError, match="--update"):
        riffle.calibrate(source, tmp_path / "cuts.json")
    assert (tmp_path / "cuts.json").read_text() == "mine"
