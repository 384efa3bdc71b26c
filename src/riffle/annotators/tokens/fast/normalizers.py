"""A tokenizer's normalizers, on many texts at once.

Most of them change one cluster at a time: a character with all that may combine with it. `tokenizers` itself
normalizes each distinct cluster, once.
"""

import unicodedata
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from riffle.annotators.tokens.fast.characters import CharacterTable
from riffle.annotators.tokens.fast.config import NotCoveredError, Settings, in_order
from riffle.annotators.tokens.fast.spans import Bytes, Places, cut_out
from riffle.annotators.tokens.reference import load_probe
from riffle.kernels.buffers import as_texts, value_bytes
from riffle.kernels.characters import read_code
from riffle.kernels.jit import kernel
from riffle.kernels.operations import as_int, copy_bytes

Normalize = Callable[[pa.Array], pa.Array]

_BY_CLUSTER = ("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "BertNormalizer", "Precompiled")
_WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_REMEMBERED_CHARACTERS = 1 << 19

_CHANGES, _JOINS_LAST, _JOINS_NEXT = 1, 2, 4


def load_normalizer(settings: Settings | None) -> Normalize:
    members = list(map(_load_one, in_order(settings)))

    def normalize(texts: pa.Array) -> pa.Array:
        for member in members:
            texts = member(texts)
        return texts

    return normalize


def prepend(prefix: str, texts: pa.Array, where: pa.Array | bool = True) -> pa.Array:
    """An empty text stays empty."""
    prefixed = pc.binary_replace_slice(texts, 0, 0, prefix)
    return pc.if_else(pc.and_(pc.greater(pc.binary_length(texts), 0), where), prefixed, texts)


def _load_one(settings: Settings) -> Normalize:
    match settings:
        case {"type": kind} if kind in _BY_CLUSTER:
            return _ClusterNormalizer(settings)
        case {"type": "Prepend", "prepend": prefix}:
            return partial(prepend, prefix)
        case {"type": "Replace", "pattern": {"String": old}, "content": new} if old:
            return partial(pc.replace_substring, pattern=old, replacement=new)
        case {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " " | "▁" as new}:
            return partial(pc.replace_substring_regex, pattern=" {2,}", replacement=new)
        case {"type": "Strip", "strip_left": left, "strip_right": right} if left or right:
            trim = pc.utf8_trim if left and right else pc.utf8_ltrim if left else pc.utf8_rtrim
            return partial(trim, characters=_WHITE_SPACE)
    raise NotCoveredError


def _how_it_joins(character: str) -> int:
    """Too large a cluster costs only time, so whatever any version of Unicode might combine is joined."""
    first = unicodedata.normalize("NFKD", character)[0]
    kinds = {unicodedata.category(character), unicodedata.category(first)}
    is_jamo = unicodedata.name(first, "").startswith(("HANGUL CHOSEONG", "HANGUL JUNGSEONG", "HANGUL JONGSEONG"))
    if "\uac00" <= character <= "\ud7a3" or character in "\t\n":
        return 0
    # The rare scripts are where new versions add rules. U+0D4E is the one other letter that leans on the next.
    is_rare = "\U00010000" <= character < "\U0001f000" or character == "\u0d4e"
    if is_jamo or is_rare or kinds & {"Cf", "Cn"} or character == "\r" or unicodedata.combining(character) == 9:
        return _JOINS_LAST | _JOINS_NEXT
    # BERT drops controls and U+FFFD, so that the marks around them meet. Skin tones are of the category Sk.
    is_dropped = kinds & {"Cc", "Co"} or character == "\ufffd"
    return _JOINS_LAST if is_dropped or kinds & {"Mn", "Mc", "Me"} or ("Sk" in kinds and character > "\x7f") else 0


class _ClusterNormalizer:
    def __init__(self, settings: Settings) -> None:
        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        model = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
        self._to_bytes = load_probe(model, normalizer=settings)
        self._known: dict[str, str] = {}
        self._remembered = 0
        self._characters = CharacterTable(lambda new: [_how_it_joins(c) | _CHANGES * (self._ask(c) != c) for c in new])

    def __call__(self, texts: pa.Array) -> pa.Array:
        self._characters.learn(texts)
        data, offsets = value_bytes(texts)
        starts, ends = _find_clusters(data, offsets, self._characters.classes)
        clusters = cut_out(data, starts, ends).dictionary_encode()
        results = pa.array(map(self._recall, clusters.dictionary.to_pylist()), pa.large_string())
        if results.equals(clusters.dictionary):
            return texts
        return as_texts(*_splice(data, offsets, starts, ends, *value_bytes(results.take(clusters.indices))))

    def _ask(self, text: str) -> str:
        return bytes(self._to_bytes(text)).decode()

    def _recall(self, cluster: str) -> str:
        if cluster not in self._known:
            if self._remembered > _REMEMBERED_CHARACTERS:
                self._known, self._remembered = {}, 0
            self._known[cluster] = self._ask(cluster)
            self._remembered += len(cluster)
        return self._known[cluster]


@kernel
def _find_clusters(data: Bytes, offsets: Places, classes: NDArray[np.uint8]) -> tuple[Places, Places]:
    """The starts and ends of all but those that are one character which stays as it is."""
    starts, ends = np.empty(offsets[-1] - offsets[0], np.int64), np.empty(offsets[-1] - offsets[0], np.int64)
    base, count = as_int(data.ctypes.data), 0
    for row in range(len(offsets) - 1):
        at, end = offsets[row], offsets[row + 1]
        start, is_listed, takes_next = at, False, False
        while at < end:
            code, size = read_code(base + at)
            own = classes[code]
            joins = own & _JOINS_LAST != 0
            if not (joins or takes_next):
                start, is_listed = at, False
            if own or takes_next:
                count += not is_listed
                starts[count - 1], ends[count - 1], is_listed = start, at + size, True
                takes_next = own & _JOINS_NEXT != 0 or (takes_next and joins)
            at += size
    return starts[:count], ends[:count]


@kernel
def _splice(
    data: Bytes, offsets: Places, starts: Places, ends: Places, new: Bytes, new_offsets: Places
) -> tuple[Bytes, Places]:
    """The texts with a new text in place of each stretch."""
    spliced, edges = np.empty(offsets[-1] - offsets[0] + new_offsets[-1], np.uint8), np.zeros(len(offsets), np.int64)
    source, target = as_int(data.ctypes.data), as_int(spliced.ctypes.data)
    size = span = 0
    for row in range(len(offsets) - 1):
        at, end = offsets[row], offsets[row + 1]
        while span < len(starts) and starts[span] < end:
            copy_bytes(target + size, source + at, starts[span] - at)
            size += starts[span] - at
            for byte in range(new_offsets[span], new_offsets[span + 1]):
                spliced[size], size = new[byte], size + 1
            at, span = ends[span], span + 1
        copy_bytes(target + size, source + at, end - at)
        size += end - at
        edges[row + 1] = size
    return spliced[:size], edges
