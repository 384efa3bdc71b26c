import sys

import numpy as np
import pyarrow as pa
import pytest
from helpers import read_jsonl
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

from riffle.annotators.base import load_starter
from riffle.annotators.lite import v1
from riffle.annotators.profile import load_profile
from riffle.storage.identity import hash_file

SPACES = [chr(code) for code in range(sys.maxunicode) if chr(code).isspace()]


def annotate(texts):
    return [
        array.to_numpy() for array in load_starter(load_profile("lite", None))(pa.array(texts, pa.large_string()), {})()
    ]


def test_it_ranks_like_the_real_classifier(scored_pages):
    scores, _ = annotate([row["text"] for row in scored_pages])
    assert spearmanr(scores, [row["score"] for row in scored_pages]).statistic > 0.9  # It has seen these pages.


def test_its_thresholds_spread_other_web_pages_over_the_buckets(shared):
    scores, _ = annotate([row["text"] for row in read_jsonl(shared / "web/c4_demo.jsonl")])
    quarters = np.searchsorted(v1.built_in_cuts(), scores) // 5
    assert np.bincount(quarters).min() > 0.1 * len(scores)


def test_lite_v1_is_small_and_never_changes():
    assert v1.PATH.stat().st_size <= 2_000_000
    assert hash_file(v1.PATH) == "1132941f62ed419a1b334f7a8ed7f67b"
    texts = ["Plants turn light into chemical energy.", "BUY NOW — 50% off!", ""]
    assert annotate(texts)[0] == pytest.approx([1.122972, -0.079571, 0.0], abs=1e-5)


@given(st.lists(st.text(), min_size=1))
def test_a_score_is_finite_and_does_not_depend_on_its_neighbours(texts):
    together = annotate(texts)[0]
    assert np.isfinite(together).all()
    assert together.tolist() == [annotate([text])[0][0] for text in texts]


@given(
    st.lists(
        st.text(
            st.sampled_from([*SPACES, *"ab\u200b\u2019\u3001\xa1\x00"]) | st.characters(codec="utf-8"), max_size=120
        ),
        min_size=1,
    )
)
def test_word_count_equals_pythons_split(texts):
    assert annotate(texts)[1].tolist() == [len(text.split()) for text in texts]


def test_word_count_equals_pythons_split_on_real_pages(web_texts):
    assert annotate(web_texts)[1].tolist() == [len(text.split()) for text in web_texts]
