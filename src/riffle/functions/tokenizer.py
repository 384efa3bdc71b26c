"""A tokenizer counts by its vocabulary, template and options, not by the state that a call leaves in it.

Its copy shares the vocabulary, which would take up to a second to copy.
"""

import contextlib
import copy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash

from riffle.storage.identity import hash_file

_OPTIONS = (
    *("model_max_length", "padding_side", "truncation_side", "model_input_names", "split_special_tokens"),
    *("clean_up_tokenization_spaces", "special_tokens_map", "all_special_tokens", "add_bos_token", "add_eos_token"),
    *("add_prefix_space", "src_lang", "tgt_lang", "mode", "_mode", "sanitize_control_tokens"),
)
_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_MODEL_OPTIONS = ("dropout", "unk_token", "byte_fallback", "ignore_merges", "fuse_unk", "max_input_chars_per_word")
# Where it was loaded from.
_PLACES = ("name_or_path", "is_local", "local_files_only", "cache_dir", "token", "revision", "_commit_hash")


def is_tokenizer(value: object) -> bool:
    module = sys.modules.get("transformers.tokenization_utils_base")
    return module is not None and isinstance(value, module.PreTrainedTokenizerBase)


def is_backend(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("tokenizers"), "Tokenizer", None)


def copy_backend(backend: Any) -> Any:
    clone = type(backend)(backend.model)
    for name in _STEPS:
        step = getattr(backend, name)
        with contextlib.suppress(Exception):  # A step that is written in Python cannot be copied.
            step = copy.copy(step)
        if step is not None:
            setattr(clone, name, step)
    clone.add_tokens([token for _, token in sorted(backend.get_added_tokens_decoder().items())])
    if _added_tokens(clone) != _added_tokens(backend):
        clone = copy.deepcopy(backend)
    clone.encode_special_tokens = backend.encode_special_tokens
    if backend.truncation:
        clone.enable_truncation(**backend.truncation)
    if backend.padding:
        clone.enable_padding(**backend.padding)
    return clone


def _added_tokens(backend: Any) -> dict[int, str]:
    return {number: repr(token) for number, token in backend.get_added_tokens_decoder().items()}


def glance_at_model(backend: Any) -> object:
    """At the part that a copy shares."""
    model = backend.model
    return backend.get_vocab_size(False), [getattr(model, name, None) for name in _MODEL_OPTIONS]


def tokenizer_facts(tokenizer: Any, remember: Callable[[object, Callable[[], str]], str]) -> dict[str, Any]:
    """`remember(owner, compute)` may skip hashing a vocabulary that it has hashed before."""
    options = {name: _attribute(tokenizer, name) for name in _OPTIONS}
    backend = _attribute(tokenizer, "backend_tokenizer")
    if backend is not None:
        vocabulary = remember(tokenizer, lambda: xxhash.xxh3_128_hexdigest(backend.model.__getstate__()))
        options["steps"] = [step and step.__getstate__() for step in (getattr(backend, name, None) for name in _STEPS)]
        options["dropout"] = getattr(backend.model, "dropout", None)
    else:
        vocabulary = remember(tokenizer, lambda: _python_vocabulary(tokenizer))
        settings = sorted((_attribute(tokenizer, "init_kwargs") or {}).items())
        options["settings"] = {
            name: repr(_attribute(tokenizer, name, value))
            for name, value in settings
            if name not in _PLACES
            and not name.endswith(("_file", "_path"))
            and isinstance(value, str | int | float | dict)
        }
    added = sorted(
        (number, repr(token)) for number, token in (_attribute(tokenizer, "added_tokens_decoder") or {}).items()
    )
    return {
        "vocabulary": [vocabulary, added],
        "chat template": _attribute(tokenizer, "chat_template"),
        "options": options,
    }


def _attribute(tokenizer: Any, name: str, default: Any = None) -> Any:
    try:
        return getattr(tokenizer, name)
    except (AttributeError, NotImplementedError):
        return default


def _python_vocabulary(tokenizer: Any) -> str:
    # Mistral's back end has its vocabulary and its template's version in one file.
    if (path := _attribute(tokenizer, "_tokenizer_path")) and Path(path).is_file():
        return hash_file(Path(path))
    pieces = _attribute(tokenizer, "sp_model")
    merges = list((_attribute(tokenizer, "bpe_ranks") or {}).items())
    described = repr([sorted(tokenizer.get_vocab().items()), merges]).encode(errors="surrogatepass")
    return xxhash.xxh3_128_hexdigest(described + (pieces.serialized_model_proto() if pieces else b""))
