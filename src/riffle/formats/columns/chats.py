"""A chat where a text is expected."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

ChatToText = Callable[[list[dict[str, Any]]], Any]

USUAL_COLUMNS = ("messages", "conversations")
BESIDE_MESSAGES = ("system", "tools", "functions", "chat_template_kwargs")
"""The columns that `sft.chat` renders too."""

_SPEAKERS, _CONTENTS = ("role", "from"), ("content", "value")


def is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(message, dict) and not message.keys().isdisjoint(_SPEAKERS + _CONTENTS) for message in value)
    )


def whole_chat(messages: list[dict[str, Any]]) -> str:
    """Each message as `speaker: content`, with whatever else it has, such as calls, as JSON."""
    return "\n\n".join(map(_spelled, map(as_alone, messages)))


def with_setting(messages: list[dict[str, Any]], beside: Mapping[str, Any]) -> list[dict[str, Any]]:
    """After a message for each of the columns `BESIDE_MESSAGES` that has a value."""
    return [*({"role": name, "content": as_text(value)} for name, value in beside.items() if value), *messages]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(as_alone(value), order="sorted").decode()


def describe_chats(text_field: str) -> dict[str, str]:
    """For a plan. One without this took the first message of `messages`."""
    return {"a chat's text": "all of it"} if text_field == "messages" else {}


def first_message(messages: list[dict[str, Any]]) -> Any:
    return messages[0].get("content")


def no_text(messages: list[dict[str, Any]]) -> Any:
    return messages


def _spelled(message: dict[str, Any]) -> str:
    speaker = next((message.pop(key) for key in _SPEAKERS if key in message), "")
    content = next((message.pop(key) for key in _CONTENTS if isinstance(message.get(key), str)), "")
    return f"{speaker}: {content}" + ("\n" + msgspec.json.encode(message, order="sorted").decode() if message else "")


def as_alone(value: Any) -> Any:
    """Arrow adds nulls, and turns integers into floats, by what the other rows of a batch hold."""
    if isinstance(value, dict):
        return {key: as_alone(item) for key, item in value.items() if item is not None}
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return list(map(as_alone, value)) if isinstance(value, list) else value
