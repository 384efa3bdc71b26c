"""Byte-level BPE through gigatoken, which is given only the vocabulary, the merges and the pattern."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
import pyarrow as pa

from riffle.annotators.tokens.encoded import UNFIT, Encoded, EncodeTexts
from riffle.annotators.tokens.fast.added import around_added
from riffle.annotators.tokens.fast.characters import CharacterTable
from riffle.annotators.tokens.fast.config import Config, NotCoveredError, Settings, in_order, require
from riffle.annotators.tokens.fast.digits import SINGLE_DIGITS, around_digits, digit_mark
from riffle.annotators.tokens.fast.patterns import known_splitting
from riffle.annotators.tokens.reference import load_probe

# gigatoken remembers every distinct word, so it is loaded afresh before they pass a few hundred megabytes.
# Rare words take many tokens, so the tokens beyond one for each five bytes stand in for their number.
_RARE_TOKENS_BEFORE_RELOAD = 10_000_000
# Each text takes an array of its own for a moment.
_TEXTS_AT_ONCE = 1 << 14
# Between these, a character shows whether it is a capital, a small letter, a mark, a number, punctuation or a space.
_NEIGHBOURS = "aA1.' \t"
_CONTEXT = "a{0} {0}Aa 1{0} ..{0}. a'{0}a \t{0}\n"


def byte_letters() -> list[str]:
    """How a byte-level vocabulary spells each byte: a visible one as in Latin-1, and the others from U+0100 on."""
    others = iter(range(0x100, 0x200))
    return [chr(byte if 0x20 < byte < 0x7F or (byte > 0xA0 and byte != 0xAD) else next(others)) for byte in range(256)]


def load_byte_level(config: Config, ids: Mapping[str, int]) -> EncodeTexts:
    model, members = config.model, in_order(config.pre_tokenizer)
    # Of a merge that is listed twice, each library takes another rank.
    require(model.is_plain_bpe and len(merges := model.read_merges()) == len(set(merges)))
    splits_digits = members[0] == SINGLE_DIGITS
    splitting = known_splitting(members[splits_digits:])
    # gigatoken wants a token for every byte. `tokenizers` has several ways without, so such texts are left to it.
    missing, size = [letter for letter in byte_letters() if letter not in ids], max(ids.values()) + 1
    vocabulary = {**ids, **{letter: id for id, letter in enumerate(missing, size)}} if missing else model.vocab
    mark = digit_mark(size + len(missing))
    own = {"type": "BPE", "vocab": vocabulary, "merges": model.merges, "ignore_merges": model.ignore_merges}
    backend = _Backend({"model": own, "pre_tokenizer": splitting, "added_tokens": [mark] * splits_digits})
    disputed = _disputed_characters(splitting)
    require(not disputed.classes[:0x80].any())
    encode = around_digits(mark, backend.encode) if splits_digits else backend.encode

    def encode_checked(texts: pa.Array) -> Encoded:
        encoded = encode(texts)
        if missing:
            encoded.ids[encoded.ids >= size] = UNFIT
        return encoded.unfit_where(disputed.learn(texts) != 0)

    return around_added([(token, UNFIT) for token in _unspelled(ids)], encode_checked)


def _unspelled(tokens: Collection[str]) -> list[str]:
    """Those with a character that stands for no byte. gigatoken finds them in a text, and `tokenizers` may not."""
    letters = byte_letters()
    find = re.compile(f"[^{re.escape(''.join(letters))}]").search
    found = list(filter(find, tokens)) if find("".join(tokens)) else []
    # Version 1 reads the rest of such a token as bytes, which differs from its text beyond ASCII.
    require(all(map(str.isascii, set("".join(found)).intersection(letters))))
    return found


class _Backend:
    def __init__(self, config: Settings) -> None:
        self._config = msgspec.json.encode(config)
        self._reload()

    def encode(self, texts: pa.Array) -> Encoded:
        if len(texts) > _TEXTS_AT_ONCE:
            starts = range(0, len(texts), _TEXTS_AT_ONCE)
            return Encoded.joined([self.encode(texts[at : at + _TEXTS_AT_ONCE]) for at in starts])
        if self._rare_tokens > _RARE_TOKENS_BEFORE_RELOAD:
            self._reload()
        encoded = Encoded.of(list(map(self._backend.encode, texts.view(pa.large_binary()).to_pylist())))
        tokens, size = len(encoded.ids), texts.nbytes - 8 * len(texts)
        # Short words that never recur, such as ids, take the most memory for their tokens.
        self._rare_tokens += max(tokens - size // 5, size // 100) + 8 * max(tokens - size // 3, 0)
        return encoded

    def _reload(self) -> None:
        import gigatoken

        self._backend: Any = None  # Freed before the next is made.
        try:
            self._backend, self._rare_tokens = gigatoken.Tokenizer.from_json(self._config).backend, 0
        except (ValueError, RuntimeError) as error:
            raise NotCoveredError from error


def _disputed_characters(splitting: Settings) -> CharacterTable:
    """Those at which the two libraries split differently, as they know different versions of Unicode.

    The tokenizer's own vocabulary could hide that. This one merges a character with its neighbours wherever it may.
    """
    letters = byte_letters()
    neighbours = [letters[ord(character)] for character in _NEIGHBOURS]
    pairs = [(near, lead) for near in neighbours for lead in letters[0xC0:]]
    pairs += [(last, near) for near in neighbours for last in letters[0x80:0xC0]]
    vocabulary = {token: id for id, token in enumerate([*letters, *map("".join, pairs)])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": pairs}
    theirs, ours = load_probe(model, pre_tokenizer=splitting), _Backend({"model": model, "pre_tokenizer": splitting})

    def are_disputed(new: list[str]) -> list[bool]:
        contexts = {character: _CONTEXT.format(character) for character in new if not _is_old_letter(character)}
        found = zip(
            contexts.items(), ours.encode(pa.array(contexts.values(), pa.large_string())).by_text(), strict=True
        )
        disputed = {character for (character, text), ids in found if ids.tolist() != theirs(text)}
        return [character in disputed for character in new]

    return CharacterTable(are_disputed)


def _is_old_letter(character: str) -> bool:
    """An ideograph or a Hangul syllable that every version has. There are too many to try each."""
    return "\u4e00" <= character <= "\u9fa5" or "\uac00" <= character <= "\ud7a3"
