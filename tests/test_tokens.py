import json
from pathlib import Path

import pyarrow as pa
import pytest
import tokenizers
from helpers import EXAMPLE_TEXTS, hub_tokenizer, read_rows, write_jsonl, write_profile
from hypothesis import given, settings
from hypothesis import strategies as st

import riffle
from riffle.annotators.models.source import find_model
from riffle.annotators.tokens.counter import TokenCounter

GPT2 = "openai-community/gpt2"


def pair(path):
    """riffle's counter, and the same from `tokenizers`."""
    counter, oracle = TokenCounter(find_model(str(path), None, Path())), tokenizers.Tokenizer.from_file(str(path))
    oracle = oracle.compile() if hasattr(oracle, "compile") else oracle
    return counter, lambda texts: [len(encoding.ids) for encoding in oracle.encode_batch(texts)]


def count(counter, texts):
    return counter.count(pa.array(texts, pa.large_string())).tolist()


@pytest.fixture(scope="module")
def gpt2():
    return pair(hub_tokenizer(GPT2))


def test_gpt2_takes_the_fast_path_and_matches_on_every_shared_page(gpt2, web_texts):
    counter, oracle = gpt2
    assert counter.is_fast
    assert count(counter, web_texts) == oracle(web_texts)


def test_gpt2_matches_on_every_character(gpt2):
    counter, oracle = gpt2
    codes = [code for code in range(0x34000) if not 0xD800 <= code < 0xE000]
    texts = ["".join(f"a{chr(c)}'s {chr(c)}1. {chr(c)} " for c in codes[i : i + 64]) for i in range(0, len(codes), 64)]
    assert count(counter, texts) == oracle(texts)


@settings(max_examples=300)
@given(
    st.lists(st.text() | st.sampled_from([" ", "  ", "\n", "'s", "'", "<|endoftext|>", "\u3000", "12"])).map("".join)
)
def test_gpt2_matches_on_any_text(gpt2, text):
    counter, oracle = gpt2
    assert count(counter, [text]) == oracle([text])


def test_gpt2_counts_equal_finewebs_own(shared, out):
    hub_tokenizer(GPT2)
    riffle.annotate(shared / "quality/fineweb-edu-scored.jsonl.gz", out, tokenizer=GPT2)
    rows = read_rows(out)
    assert len(rows) == 1000
    assert [row["gpt2_token_count"] for row in rows] == [row["token_count"] for row in rows]


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct", "FacebookAI/roberta-base"]
)
def test_other_tokenizers_match_with_their_special_tokens(name):
    counter, oracle = pair(hub_tokenizer(name))
    texts = [*EXAMPLE_TEXTS, "", "a <mask> [SEP] <|im_end|> 1234"]
    assert count(counter, texts) == oracle(texts)


def test_a_stored_limit_does_not_cut_the_count_and_extra_is_added(gpt2, tmp_path, out):
    config = json.loads(hub_tokenizer(GPT2).read_bytes())
    config["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    config["normalizer"] = {"type": "NFC"}  # Off the fast path.
    (tmp_path / "model").mkdir()
    (tmp_path / "model/tokenizer.json").write_text(json.dumps(config))
    profile = write_profile(tmp_path / "p.toml", {"kind": "tokens", "column": "n", "model": "model", "extra": 1})
    riffle.annotate(write_jsonl(tmp_path / "a.jsonl", [{"text": EXAMPLE_TEXTS[0]}]), out, profile=profile)
    assert read_rows(out)[0]["n"] == gpt2[1](EXAMPLE_TEXTS[:1])[0] + 1


def test_a_file_that_is_no_tokenizer_is_refused(corpus, out):
    with pytest.raises(riffle.RefusedError, match="not a usable tokenizer"):
        riffle.annotate(corpus, out, tokenizer=corpus / "a.jsonl")
