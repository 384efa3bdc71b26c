"""A prompt and its completion as one text, trained on the completion."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from riffle.dataset.sft.fields import Text, fill, require_text
from riffle.dataset.sft.labels import Layout
from riffle.dataset.sft.mistral import is_backend
from riffle.dataset.sft.tokens import ControlTokens, document_tokens, encode, require_tokenizer, tokenize
from riffle.errors import RefusedError


@dataclass(frozen=True)
class Completion:
    tokenizer: Any
    prompt: Text
    completion: Text
    layout: Layout
    opening_ids: list[int]
    end_id: int
    document: ControlTokens
    """The tokens that open or close one."""

    def __call__(self, row: Mapping[str, Any]) -> dict[str, list[int]]:
        prompt, completion = fill(self.prompt, row), fill(self.completion, row)
        # One that was cut from a rendered chat ends in EOS already, and perhaps in a line break after it.
        while (end := self.tokenizer.convert_ids_to_tokens(self.end_id)) and completion.rstrip().endswith(end):
            completion = completion.rstrip().removesuffix(end)
        opens = not prompt and (start := self.tokenizer.bos_token) and completion.startswith(start)
        prompt, completion = (start, completion.removeprefix(start)) if opens else (prompt, completion)
        prompt = ControlTokens(()).escaped(prompt)
        text = prompt + self.document.escaped(completion)
        ids, spans = tokenize(self.tokenizer, text, [(len(prompt), len(text))], self.document)
        first = spans[0][0] if spans else len(ids)
        if ids[: len(self.opening_ids)] != self.opening_ids:
            ids, first = self.opening_ids + ids, first + len(self.opening_ids)
        if ids[first:][-1:] != [self.end_id]:
            ids.append(self.end_id)
        return self.layout.columns(ids, [(first, len(ids))])


def completion(
    tokenizer: Any,
    prompt: Text = "{prompt}",
    completion: Text = "{completion}",
    *,
    max_length: int | None = None,
    shift_labels: bool = False,
) -> Completion:
    """A function for `map` that gives input_ids, attention_mask and labels, trained on the completion and EOS.

    `prompt` and `completion` are format strings over the row's columns, or functions of the row. There is
    one BOS if the tokenizer adds one, and one EOS unless `max_length` cuts it off.
    """
    require_tokenizer(tokenizer)
    require_text("prompt", prompt)
    require_text("completion", completion)
    opening, closing = _added_around_text(tokenizer)
    end_id = tokenizer.eos_token_id if tokenizer.eos_token_id is not None else next(iter(closing), None)
    if end_id is None:
        raise RefusedError("The tokenizer has no EOS token, so a model could not learn to stop. Set its eos_token.")
    # mistral_common takes no text for a special token.
    document = ControlTokens(() if is_backend(tokenizer) else document_tokens(tokenizer))
    return Completion(tokenizer, prompt, completion, Layout(max_length, shift_labels), opening, end_id, document)


def _added_around_text(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Found by trying, as options such as add_bos_token do not always tell."""
    bare, whole = encode(tokenizer, "a"), list(tokenizer.encode("a"))
    start = next(index for index in range(len(whole) + 1) if whole[index : index + len(bare)] == bare)
    return whole[:start], whole[start + len(bare) :]
