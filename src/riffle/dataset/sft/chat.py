"""A conversation as one text, trained on the assistant's turns."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from riffle.dataset.sft import mistral
from riffle.dataset.sft.conversation import Message, MessageSource, read_messages, read_tools, require_source
from riffle.dataset.sft.generation_tags import split_at_edges, with_visible_tags
from riffle.dataset.sft.labels import Layout, Span
from riffle.dataset.sft.offsets import require_tokenizer, tokenize
from riffle.dataset.sft.tool_calls import fit_calls, with_text
from riffle.dataset.sft.turns import assistant_spans
from riffle.errors import RefusedError


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    messages: MessageSource
    chat_template: str | None
    layout: Layout
    turn_end: re.Pattern[str] | None
    """What may end a turn. None for Mistral's back end, which makes tokens with no template or text between."""

    def __call__(self, row: Mapping[str, Any]) -> dict[str, list[int]]:
        messages, tools = read_messages(row, self.messages), read_tools(row)
        if self.turn_end is None:
            return self.layout.columns(*mistral.tokenize_chat(self.tokenizer, with_text(messages), tools))
        return self.layout.columns(*tokenize(self.tokenizer, *self._render(messages, tools, self.turn_end)))

    def _render(self, messages: list[Message], tools: Any, special: re.Pattern[str]) -> tuple[str, list[Span]]:
        template = self.tokenizer.get_chat_template(self.chat_template, tools)
        tagged = with_visible_tags(template)

        def render(messages: list[Message], prompted: bool) -> str:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=tagged or template, add_generation_prompt=prompted, tokenize=False
            )

        messages = fit_calls(messages, render)
        return split_at_edges(render(messages, False)) if tagged else assistant_spans(render, messages, special)


def chat(
    tokenizer: Any,
    *,
    max_length: int | None = None,
    messages: MessageSource = None,
    chat_template: str | None = None,
    shift_labels: bool = False,
) -> Chat:
    """A function for `map` that gives input_ids, attention_mask and labels, trained on the assistant's turns.

    `messages` is a column's name (by default `messages`, else `conversations`), a function of the row, or a
    list of messages whose contents are format strings. The ids are those of `apply_chat_template`.
    """
    require_tokenizer(tokenizer)
    require_source(messages)
    layout = Layout(max_length, shift_labels)
    if mistral.is_backend(tokenizer):
        if chat_template is not None:
            raise RefusedError("A mistral_common tokenizer has its format built in. Leave chat_template out.")
        return Chat(tokenizer, messages, None, layout, None)
    if not (chat_template or tokenizer.chat_template):
        raise RefusedError(
            f"The tokenizer {tokenizer.name_or_path!r} has no chat template. Pass chat_template=, or use completion."
        )
    return Chat(tokenizer, messages, chat_template, layout, _turn_end(tokenizer))


def _turn_end(tokenizer: Any) -> re.Pattern[str]:
    added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    tokens = {token for token in (*added, *tokenizer.all_special_tokens) if token.strip()}
    any_token = "|".join(map(re.escape, sorted(tokens, key=lambda token: (-len(token), token)))) or "(?!)"
    # Some templates close the answer with one token and the turn with EOS, and generation stops only at that.
    return re.compile(f"(?:{any_token})(?:{re.escape(tokenizer.eos_token or '')})?")
