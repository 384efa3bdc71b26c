"""Tokenize a text once, and find the tokens that overlap given ranges of its characters."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from riffle.dataset.sft.labels import Span
from riffle.errors import RefusedError


def require_tokenizer(tokenizer: Any) -> None:
    if not hasattr(tokenizer, "eos_token_id"):
        raise RefusedError(
            f"Expected a tokenizer of transformers, not a {type(tokenizer).__name__}. "
            "Load one with AutoTokenizer.from_pretrained."
        )


def tokenize(tokenizer: Any, text: str, spans: Sequence[Span]) -> tuple[list[int], list[Span]]:
    """No special token is added. A token that lies partly inside a span, as " Paris" may, belongs to it."""
    spans = [(start, end) for start, end in spans if start < end]
    if not getattr(tokenizer, "is_fast", False):
        ids = encode(tokenizer, text)
        return ids, [_span_without_offsets(tokenizer, text, ids, span) for span in spans]
    encoded = tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=True, return_attention_mask=False, verbose=False
    )
    offsets = encoded["offset_mapping"]
    return encoded["input_ids"], [
        (bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0)))
        for start, end in spans
    ]


def encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False)) if text else []


def decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Of the beginning that the two have in common."""
    shortest = min(len(first), len(second))
    if first[:shortest] == second[:shortest]:
        return shortest
    return next(index for index in range(shortest) if first[index] != second[index])


def _span_without_offsets(tokenizer: Any, text: str, ids: list[int], span: Span) -> Span:
    first, _ = _tokens_before(tokenizer, text[: span[0]], ids)
    if span[1] == len(text):
        return first, len(ids)
    last, splits_token = _tokens_before(tokenizer, text[: span[1]], ids)
    return first, last + splits_token


def _tokens_before(tokenizer: Any, beginning: str, ids: list[int]) -> tuple[int, bool]:
    """How many of the ids lie wholly in the text's beginning, and whether the next starts in it."""
    alone = encode(tokenizer, beginning)
    count = shared_length(alone, ids)
    if count == len(alone):
        return count, False
    # Alone, its last characters merge differently, so those tokens are compared as text. One token of
    # context keeps the decoder from dropping a leading space.
    context = max(count - 1, 0)
    rest = decode(tokenizer, alone[context:])
    while count < len(ids) and rest.startswith(decode(tokenizer, ids[context : count + 1])):
        count += 1
    return count, decode(tokenizer, ids[context:count]) != rest
