"""Split texts into words as BERT and SentencePiece do."""

import re
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from riffle.annotators.tokens.encoded import Encoded, EncodeTexts
from riffle.annotators.tokens.fast.characters import CharacterTable
from riffle.annotators.tokens.fast.config import Config, NotCoveredError, Settings, in_order, require
from riffle.annotators.tokens.fast.normalizers import prepend
from riffle.annotators.tokens.fast.spans import Bytes, Places
from riffle.annotators.tokens.fast.word_cache import SLACK, EncodeWords, WordCache
from riffle.annotators.tokens.reference import load_probe
from riffle.kernels.buffers import value_bytes
from riffle.kernels.characters import read_code
from riffle.kernels.jit import kernel
from riffle.kernels.operations import as_int

_SPACE = "▁"
_SPACE_CODE = ord(_SPACE)
_SPACE_BYTES = tuple(_SPACE.encode())
_BYTE_TOKEN = "<0x[0-9A-F]{2}>"
# Gemma's normalizer leaves no space for its pre-tokenizer to split at.
_REPLACES_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}

_DROPPED, _ALONE, _OPENS, _HOLDS_NEXT = 1, 2, 4, 8


def prefixes_only_the_start(config: Config) -> bool:
    """Whether what follows an added token is split otherwise than a text's start."""
    return any(settings.get("prepend_scheme") == "first" for settings in in_order(config.pre_tokenizer))


def by_words(config: Config, ids: Mapping[str, int], encode_words: EncodeWords) -> EncodeTexts:
    dropping, metaspace = _read_splitting(config)
    scheme = metaspace and metaspace.get(
        "prepend_scheme", "always" if metaspace.get("add_prefix_space", True) else "never"
    )
    is_split = bool(dropping) if metaspace is None else metaspace.get("split", True)
    require(not (dropping and metaspace) or (is_split and scheme == "always"))
    require(scheme != "first" or not in_order(config.normalizer))
    classify = _by_splitting(dropping, bool(metaspace)) if is_split else _by_merges(config, ids)
    characters = CharacterTable(lambda new: list(map(classify, new)))
    cache = WordCache(encode_words)

    def encode(texts: pa.Array) -> Encoded:
        if metaspace and not dropping:
            texts = pc.replace_substring(texts, " ", _SPACE)
            texts = texts if scheme == "never" else prepend(_SPACE, texts, pc.invert(pc.starts_with(texts, _SPACE)))
        characters.learn(texts)
        return cache.encode(*_split(*value_bytes(texts), characters.classes, bool(dropping and metaspace)))

    return encode


def _read_splitting(config: Config) -> tuple[Settings | None, Settings | None]:
    """The pre-tokenizer that drops white space, and the one that marks it."""
    match in_order(config.pre_tokenizer):
        case []:
            return None, None
        case [{"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}]:
            require(in_order(config.normalizer)[-1:] == [_REPLACES_SPACES])
            return None, None
        case [{"type": "BertPreTokenizer" | "WhitespaceSplit"} as dropping]:
            return dropping, None
        case [{"type": "Metaspace", "replacement": "▁"} as metaspace]:
            return None, metaspace
        case [{"type": "WhitespaceSplit"} as dropping, {"type": "Metaspace", "replacement": "▁"} as metaspace]:
            return dropping, metaspace
    raise NotCoveredError


def _by_merges(config: Config, ids: Mapping[str, int]) -> Callable[[str], int]:
    """For a tokenizer that takes a text as one word: it is cut where BPE has no token that could reach across."""
    require(config.model.kind == "BPE" and not config.model.ignore_merges and _SPACE in ids)
    merged = [token for token in ids if len(token) > 1 and not re.fullmatch(_BYTE_TOKEN, token)]
    require(not re.search(_BYTE_TOKEN, "\0".join(merged)))
    merging = set("".join(merged))
    holding = {before for t in merged if _SPACE in t[1:] for before in re.findall(f"(?s).(?={_SPACE})", t)}
    return lambda c: _ALONE * (c not in merging) | _OPENS * (c == _SPACE) | _HOLDS_NEXT * (c in holding)


def _by_splitting(dropping: Settings | None, marks_spaces: bool) -> Callable[[str], int]:
    words = dropping and load_probe({"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}, pre_tokenizer=dropping)

    def classify(character: str) -> int:
        own = (0, _DROPPED, _ALONE)[len(words(f"a{character}a")) - 1] if words else 0
        return own | _OPENS * (marks_spaces and character == _SPACE)

    return classify


@kernel
def _split(data: Bytes, offsets: Places, classes: NDArray[np.uint8], marks: bool) -> tuple[Bytes, Places, Places]:
    """The words, their offsets, and the number of words before each text. With `marks`, each begins with a ▁."""
    most = offsets[-1] - offsets[0]
    words, starts = np.empty(4 * most + SLACK, np.uint8), np.empty(most + 1, np.int64)
    edges = np.zeros(len(offsets), np.int64)
    base, size, count = as_int(data.ctypes.data), 0, 0
    for row in range(len(offsets) - 1):
        at, end, last = offsets[row], offsets[row + 1], np.uint8(_DROPPED)
        while at < end:
            code, width = read_code(base + at)
            own = classes[code]
            if not own & _DROPPED:
                if last & (_DROPPED | _ALONE) or own & _ALONE or (own & _OPENS and not last & _HOLDS_NEXT):
                    starts[count], count = size, count + 1
                    if marks and code != _SPACE_CODE:
                        words[size], words[size + 1], words[size + 2] = _SPACE_BYTES
                        size += 3
                words[size] = data[at]
                for later in range(1, width):
                    words[size + later] = data[at + later]
                size += width
            at, last = at + width, own
        edges[row + 1] = count
    starts[count] = size
    return words, starts[: count + 1], edges
