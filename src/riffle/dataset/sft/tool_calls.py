"""Give a template its tool calls in the form that makes it write them as JSON, once."""

import contextlib
import json
import warnings
from collections.abc import Callable
from typing import Any

from riffle.dataset.sft.conversation import Message, Render

_PROBE_NAME = "probe4f9c"
_PROBE = {_PROBE_NAME: "a"}


def fit_calls(messages: list[Message], render: Render) -> list[Message]:
    """Most templates take arguments as an object, and would quote JSON text. Some print or join them instead."""
    first = next((index for index, message in enumerate(messages) if "tool_calls" in message), None)
    if first is None:
        return messages
    blank = next((index for index, message in enumerate(messages) if message["content"] is None), None)
    if blank is not None and not _takes_null(messages[: blank + 1], render):
        messages = with_text(messages)
    try:
        probe = render([*messages[:first], _with_arguments(messages[first], lambda _: _PROBE)], False)
    except TypeError:
        probe = None
    if probe is None or repr(_PROBE) in probe:
        return [_with_arguments(message, _as_text) for message in messages]
    if _PROBE_NAME in probe:
        return messages
    warnings.warn(
        "The chat template has no place for tool calls, so they are written as JSON in the assistant's text. "
        "Pass a chat_template that renders tools and tool_calls.",
        stacklevel=2,
    )
    return [_calls_in_content(message) for message in messages]


def with_text(messages: list[Message]) -> list[Message]:
    return [{**message, "content": message["content"] or ""} for message in messages]


def _takes_null(messages: list[Message], render: Render) -> bool:
    """Some templates write calls properly only if the content is None. Others fail on that, or print it."""
    for form in (messages, [_with_arguments(message, _as_text) for message in messages]):
        with contextlib.suppress(Exception):  # A template may raise anything.
            return render(form, False).count("None") == render(with_text(form), False).count("None")
    return False


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    calls = [
        {**call, "function": {**call["function"], "arguments": convert(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message


def _calls_in_content(message: Message) -> Message:
    calls = [_as_text(call["function"]) for call in message.get("tool_calls", ())]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": "\n".join(filter(None, [message["content"], *calls]))}
