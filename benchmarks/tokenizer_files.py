"""A `tokenizer.json` of each kind that has a fast path, from vocabularies that need no login."""

import importlib.util
from pathlib import Path

from benchmarks.corpus import Corpus
from riffle.annotators.models.source import find_model
from riffle.annotators.tokens.fast.patterns import DEEPSEEK_3, LLAMA_3, QWEN_2

ENDS = {
    **dict.fromkeys(("Llama 3", "Qwen's pattern", "DeepSeek's pattern"), "<|end_of_text|>"),
    **{"Mistral 7B": "</s>", "XLM-RoBERTa": "</s>", "BERT": "[SEP]"},
}
"""The kinds, each with the token that ends a text."""

_ON_THE_HUB = {"XLM-RoBERTa": "FacebookAI/xlm-roberta-base", "BERT": "google-bert/bert-base-uncased"}
_PATTERNS = {"Llama 3": [LLAMA_3], "Qwen's pattern": [QWEN_2], "DeepSeek's pattern": DEEPSEEK_3}


def tokenizer_file(kind: str, corpus: Corpus) -> Path:
    if kind in _ON_THE_HUB:
        return find_model(_ON_THE_HUB[kind], "tokenizer.json", Path()).path
    make = _with_llamas_vocabulary if kind in _PATTERNS else _mistral
    return corpus.once(f"{''.join(filter(str.isalnum, kind))}.json", lambda path: make(kind).save(str(path)))


def _packaged(package: str, path: str) -> str:
    return str(Path(importlib.util.find_spec(package).submodule_search_locations[0], path))


def _with_llamas_vocabulary(kind: str):
    from tokenizers import Regex, normalizers, pre_tokenizers
    from transformers.convert_slow_tokenizer import TikTokenConverter

    tokenizer = TikTokenConverter(_packaged("llama_models", "llama3/tokenizer.model")).tokenizer()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _PATTERNS[kind]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.normalizer = normalizers.NFC() if kind == "Qwen's pattern" else None
    reserved = [f"<|reserved_special_token_{number}|>" for number in range(254)]
    tokenizer.add_special_tokens(["<|begin_of_text|>", "<|end_of_text|>", *reserved])
    return tokenizer


def _mistral(kind: str):
    from sentencepiece import SentencePieceProcessor
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers.tokenization_utils_base import generate_merges

    real = SentencePieceProcessor(_packaged("mistral_common", "data/tokenizer.model.v1"))
    ids = {real.id_to_piece(id): id for id in range(len(real))}
    tokenizer = Tokenizer(models.BPE(ids, generate_merges(ids), unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return tokenizer
