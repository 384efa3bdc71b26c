"""The fast path beside `tokenizers`. RIFFLE_TEST_ALL=1 takes every page and code point, for about two hours."""

import json
import random
import sys
import unicodedata
from functools import cache
from pathlib import Path

import pyarrow as pa
import pytest
import tokenizer_kinds as kinds
import tokenizers
from helpers import EXHAUSTIVE, read_jsonl, read_rows

from riffle.annotators.models.source import find_model
from riffle.annotators.tokens import encoder
from riffle.annotators.tokens.encoded import UNFIT
from riffle.annotators.tokens.fast import word_cache
from riffle.annotators.tokens.fast.tokenizer import load_fast

pytestmark = [pytest.mark.xdist_group("fast tokens"), *[pytest.mark.timeout(0)] * EXHAUSTIVE]

PIECES = [
    *"aAsSeEdtx019.,'/>#-_^",
    *[" "] * 8,
    *("  ", "\n", "\r\n", "\r", "\t", "\n\n", " \n ", "\xa0", "\u3000", "\u2028", "\x85", "\x00", "\x04", "\x1d"),
    *("'s", "'S", "'LL", "'Re", "'ſ", "’t", "DON'T", "camelCase", "ǅ", "ʰ", "İ", "Σ", "ß", "the", " the", "##"),
    *("1234567", "½", "²", "١٢", "Ⅷ", "你", "好。", "の", "ー", "ｶ", "ﾞ", "한", "\u1112", "\u1161", "\u11ab", "ㅏ"),
    # Marks that compose or change places, of old and new versions of Unicode, and what they may lean on.
    *"\u0301\u0323\u0338\u0345\u0344\u1df6\u0897\u302e\U0001d165\U0001d16d\U00011935\U00011930\U00016d67",
    *("é", "Å", "ạ", "ﬁ", "´", "™", "ª", "क", "\u094d", "\u0958", "ि", "ำ", "\u0600", "\u0d4e", "\u200d", "\u200b"),
    *("👩", "\U0001f3fd", "\ufe0f", "🇩", "\U0001fae9", "\U000323b0", "\u0295Aa", "\ufffd", "\ue000", "\ufeff"),
    *("▁", "> </", "<0x41>", "<|endoftext|>", "<|im_end|>", "<|im_", "<think>", "<s>", "</s>", "<unk>", "[SEP]"),
    *("[UNK]", "<mask>"),
]
LONG = ["7" * 1001, "a" * 100, "é" * 100, "a" * 101, "ab" * 2000, " " * 700 + "x", "\r\n" * 300, "e" + "\u0301" * 400]


def hostile(count):
    rng = random.Random(0)
    return ["", *LONG, *("".join(rng.choices(PIECES, k=rng.randint(1, 9))) for _ in range(count))]


class Pair:
    def __init__(self, config, folder):
        (path := folder / "tokenizer.json").write_text(json.dumps(config))
        self.model, oracle = find_model(str(path), None, Path()), tokenizers.Tokenizer.from_file(str(path))
        self._oracle = oracle.compile() if hasattr(oracle, "compile") else oracle

    def right(self, texts, **spelling):
        if hasattr(self._oracle, "encode_batch_fast"):
            self._oracle.encode_special_tokens = spelling.pop("encode_special_tokens", False)
        encode = getattr(self._oracle, "encode_batch_fast", self._oracle.encode_batch)
        return [list(one.ids) for one in encode(texts, add_special_tokens=False, **spelling)]

    def check(self, fast, texts, share, **spelling):
        """At least that `share` of the texts must be encoded by the fast path itself."""
        left = 0
        for start in range(0, len(texts), 1000):
            some = texts[start : start + 1000]
            found = fast(pa.array(["an offset", *some], pa.large_string())[1:]).by_text()
            own = [(text, ids.tolist()) for text, ids in zip(some, found, strict=True) if UNFIT not in ids]
            right = self.right([text for text, _ in own], **spelling)
            assert [text for (text, ids), expected in zip(own, right, strict=True) if ids != expected] == []
            left += len(found) - len(own)
        assert left <= (1 - share) * len(texts)


def characters():
    """Each in the company of letters, digits and marks. A sample stands in for large blocks of like characters."""
    codes = [code for code in range(sys.maxunicode + 1 if EXHAUSTIVE else 0x20000) if not 0xD800 <= code < 0xE000]
    codes = codes if EXHAUSTIVE else [*range(0x180), *random.Random(0).sample(codes, 300)]
    return [f"a{c}'s {c}1.  {c}\u0323Aa{unicodedata.normalize('NFD', c)}" for c in map(chr, codes)]


@pytest.fixture(scope="module")
def real_texts(shared):
    sentences = [row["text"] for row in read_jsonl(shared / "sentences-75-languages.jsonl.gz")]
    if EXHAUSTIVE:
        return [*(row["text"] for name in ("web", "quality") for row in read_rows(shared / name)), *sentences]
    return [*(row["text"][:2000] for row in read_jsonl(shared / "web/c4_demo.jsonl")[:20]), *sentences[::60]]


def trained(kind, texts):
    tokenizer = tokenizers.Tokenizer.from_str(
        json.dumps(kinds.assembled(kinds.bpe([]), **kinds.BYTE_LEVEL_KINDS[kind]))
    )
    if not hasattr(tokenizer, "train_from_iterator"):
        return kinds.llama_model(3, 8000)
    alphabet, size = list(kinds.spelled(bytes(range(256)))), 30_000 if EXHAUSTIVE else 1000
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts[:: 10 if EXHAUSTIVE else 2], trainer)
    return json.loads(tokenizer.to_str())["model"]


def real(kind, texts):
    if kind in kinds.OTHER_KINDS:
        return kinds.OTHER_KINDS[kind]()
    if kind == "SmolLM2":
        return kinds.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    is_llama = kind.startswith("Llama")
    return kinds.byte_level(
        kind, kinds.llama_model(kind[-1], None if EXHAUSTIVE else 8000) if is_llama else trained(kind, texts)
    )


QUICK = ["Llama 3", "Qwen 2", "DeepSeek V3", "Llama 2", "Mistral 7B", "Gemma", "T5", "T5, converted now", "BERT"]


@pytest.fixture(scope="module", params=[*kinds.BYTE_LEVEL_KINDS, *kinds.OTHER_KINDS] if EXHAUSTIVE else QUICK)
def kind(request, real_texts, tmp_path_factory):
    pair = Pair(real(request.param, real_texts), tmp_path_factory.mktemp("kind"))
    return pair, load_fast(pair.model, spells_special=False)


def test_ids_match_on_real_text(kind, real_texts):
    kind[0].check(kind[1], real_texts, 0.99)


def test_ids_match_on_hostile_text(kind):
    kind[0].check(kind[1], hostile(50_000 if EXHAUSTIVE else 1000), 0.6)


def test_ids_match_on_each_character(kind):
    kind[0].check(kind[1], characters(), 0.1 if EXHAUSTIVE else 0.9)


@cache
def every_pair():
    """Any two neighbours may merge, so that a wrong edge of a word shows."""
    letters = sorted(set(kinds.spelled("".join(PIECES).encode())))
    merges = [[left, right] for left in letters for right in letters]
    random.Random(0).shuffle(merges)
    return kinds.bpe([*kinds.spelled(bytes(range(256))), *sorted(map("".join, merges))], merges)


@pytest.mark.parametrize("name", kinds.BYTE_LEVEL_KINDS)
def test_words_are_split_as_by_the_pattern(name, tmp_path):
    pair = Pair(kinds.byte_level(name, every_pair()), tmp_path)
    pair.check(load_fast(pair.model, spells_special=False), hostile(50_000 if EXHAUSTIVE else 1500), 0.6)


def small(**changes):
    return kinds.byte_level("Llama 3", kinds.llama_model(3, 1000) | changes.pop("model", {})) | changes


def with_tokens(*tokens, **others):
    return kinds.assembled(kinds.llama_model(3, 1000), tokens, pre_tokenizer=kinds.BYTE_LEVEL, **others)


def pieces(**changes):
    tokens = ["<unk>", *"▁aest", "▁t", "e▁", "▁▁", "aa", "e▁t", "the"]
    model = kinds.bpe(tokens, unk_token="<unk>") | changes.pop("model", {})
    return kinds.assembled(model, pre_tokenizer=kinds.metaspace("always", False)) | changes


def unigram(scores, **changes):
    model = {"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0], *map(list, scores.items())]}
    return {**pieces(pre_tokenizer=kinds.metaspace("always", True)), "model": model, **changes}


def reversed_merges():
    return kinds.llama_model(3, 1000)["merges"][::-1]


def with_unspelled(token):
    """It is written as text and not as bytes. Only version 1 of `tokenizers` finds it."""
    return small(model=kinds.bpe([token, *kinds.spelled(bytes(range(256)))]))


SCORES = {"▁": -1.1, "a": -2.3, "aa": -3.7, "ab": -1.9, "'s": -9.0}
TWICE = {"type": "TemplateProcessing", "special_tokens": {}}
TWICE |= dict.fromkeys(("single", "pair"), [{"Sequence": {"id": "A", "type_id": 0}}] * 2)

COVERED = {
    "merges in another order than their ids": lambda: small(model={"merges": reversed_merges()}),
    "tokens that no merge makes": lambda: small(model={"merges": reversed_merges()[::2]}),
    "and are not looked up": lambda: small(model={"merges": reversed_merges()[::2], "ignore_merges": False}),
    "merges as strings": lambda: small(model={"merges": list(map(" ".join, reversed_merges()))}),
    "a word not spelled in bytes": lambda: with_unspelled("ー"),
    "a missing byte": lambda: small(model=kinds.bpe([c for c in kinds.spelled(bytes(range(256))) if c != "x"])),
    **{
        name: lambda name=name: small(normalizer={"type": name})
        for name in ("NFD", "NFKC", "NFKD", "Lowercase", "StripAccents")
    },
    "strip": lambda: with_tokens(normalizer={"type": "Strip", "strip_left": True, "strip_right": True}),
    **{
        flag: lambda flag=flag: with_tokens(kinds.added("the", **{flag: True}))
        for flag in ("lstrip", "rstrip", "single_word")
    },
    "added tokens that overlap": lambda: with_tokens(
        *map(kinds.added, ("<|im_", "<|im_end|>", "s>")),
        *(kinds.added(token, special=False, normalized=True) for token in ("<S", "END", " THE")),
        kinds.added("im", special=False),
        normalizer={"type": "Lowercase"},
    ),
    "merges across a space": pieces,
    "no space before a text": lambda: pieces(pre_tokenizer=kinds.metaspace("never", True)),
    "white space dropped": lambda: pieces(pre_tokenizer={"type": "WhitespaceSplit"}),
    "ties and unknown characters": lambda: unigram(SCORES),
}
NOT_COVERED = {
    "another pattern": lambda: small(pre_tokenizer=kinds.splitting(kinds.LLAMA_3.replace("{1,3}", "{1,40}"))),
    "another behaviour": lambda: small(pre_tokenizer=kinds.splitting(kinds.LLAMA_3, behavior="Contiguous")),
    "gaps dropped": lambda: small(pre_tokenizer=kinds.splitting(*kinds.DEEPSEEK_3, behavior="Removed", invert=True)),
    "two patterns": lambda: small(
        pre_tokenizer=kinds.sequence(
            "pretokenizers", kinds.splitting(kinds.QWEN_2)["pretokenizers"][0], kinds.BYTE_LEVEL
        )
    ),
    "no pattern": lambda: small(pre_tokenizer=kinds.splitting()),
    "a space before a text": lambda: small(pre_tokenizer=kinds.BYTE_LEVEL | {"add_prefix_space": True}),
    "a pattern replaced": lambda: small(normalizer={"type": "Replace", "pattern": {"Regex": "x+"}, "content": "y"}),
    "dropout": lambda: small(model={"dropout": 1e-30}),
    "a suffix": lambda: small(model={"end_of_word_suffix": "e"}),
    "a merge listed twice": lambda: small(model={"merges": [*reversed_merges(), reversed_merges()[0]]}),
    "a token half spelled in bytes": lambda: with_unspelled("Ġの"),
    "an added token within a normalized one": lambda: with_tokens(
        kinds.added("im_"), kinds.added("<|im_end|>", special=False, normalized=True), normalizer=kinds.NFC
    ),
    "whole texts looked up": lambda: pieces(model={"ignore_merges": True}),
    "a byte that merges": lambda: pieces(model=kinds.bpe(["<unk>", *"▁a", "<0x0A>", "<0x0A>a"], byte_fallback=True)),
    "a space before only the first, normalized": lambda: pieces(
        pre_tokenizer=kinds.metaspace("first", True), normalizer=kinds.NFC
    ),
    "sums over a whole text": lambda: unigram(SCORES, pre_tokenizer=kinds.metaspace("always", False)),
    "a positive score": lambda: unigram(SCORES | {"e": 30.0}),
    "a text given twice": lambda: small(post_processor=TWICE),
}


def loaded(config, folder):
    try:
        return Pair(config, folder)
    except ValueError as error:
        pytest.skip(f"version 1 of tokenizers refuses it: {error}")


@pytest.mark.parametrize("name", [*COVERED, *NOT_COVERED])
def test_a_tokenizer_takes_the_fast_path_only_if_that_gives_its_ids(name, tmp_path):
    pair, texts = loaded((COVERED | NOT_COVERED)[name](), tmp_path), hostile(5000 if EXHAUSTIVE else 300)
    ours = encoder.TokenEncoder(pair.model)
    assert [ids.tolist() for ids in ours.encode(pa.array(texts, pa.large_string())).by_text()] == pair.right(texts)
    assert ours.is_fast == (name in COVERED)


def test_a_full_cache_of_words_starts_afresh(tmp_path, monkeypatch):
    monkeypatch.setattr(word_cache, "_MOST_WORDS", 300)
    monkeypatch.setattr(word_cache, "_WORDS_AT_ONCE", 70)
    pair = Pair(unigram(SCORES), tmp_path)
    pair.check(load_fast(pair.model, spells_special=False), hostile(1000), 1)


def test_a_special_token_as_plain_text_still_hides_those_within_it(tmp_path):
    pair = Pair(COVERED["added tokens that overlap"](), tmp_path)
    pair.check(load_fast(pair.model, spells_special=True), hostile(1000), 0.6, encode_special_tokens=True)


def test_a_special_token_that_is_a_piece_too_is_plain_text_as_on_the_slow_path(tmp_path, monkeypatch):
    model, texts = Pair(kinds.OTHER_KINDS["T5"](), tmp_path).model, pa.array(hostile(300), pa.large_string())
    fast = encoder.TokenEncoder(model, plain=["</s>", "<unk>"])
    monkeypatch.setattr(encoder, "load_fast", lambda *_, **__: None)
    found, expected = fast.encode(texts), encoder.TokenEncoder(model, plain=["</s>", "<unk>"]).encode(texts)
    assert fast.is_fast and 1 not in found.ids
    assert (found.ids.tolist(), found.lengths.tolist()) == (expected.ids.tolist(), expected.lengths.tolist())
