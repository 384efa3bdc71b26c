"""Read a row's messages and tools, in OpenAI's layout or ShareGPT's, into the form that templates expect."""

import json
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from riffle.dataset.sft.fields import fill, require_text
from riffle.errors import RefusedError, RiffleError

Message = dict[str, Any]
MessageSource = str | Sequence[Mapping[str, Any]] | Callable[[Any], Any] | None

Render = Callable[[list[Message], bool], str]
"""From messages, and whether to add the generation prompt, to a template's text."""

_USUAL_COLUMNS = ("messages", "conversations")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}
_BESIDE_CONTENT = ("tool_calls", "reasoning_content", "reasoning", "thinking")
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


def require_source(source: object) -> None:
    if source is None or isinstance(source, str) or callable(source):
        return
    if not isinstance(source, Sequence) or not all(isinstance(m, Mapping) and "role" in m for m in source):
        raise RefusedError(
            "messages must be a column's name, a function of the row, or a list of dicts with a role and a "
            f"content, not {reprlib.repr(source)}."
        )
    for message in source:
        require_text("content", message.get("content"))


def read_messages(row: Mapping[str, Any], source: MessageSource) -> list[Message]:
    """New dicts, so the row stays as it is. A call's arguments are parsed if they are JSON text.

    Content is text, but for a message of calls that has none: there it is None.
    """
    listed = _parsed(_select(row, source))
    if not isinstance(listed, list | tuple) or not listed:
        raise RiffleError(f"Expected a list of messages, not {reprlib.repr(listed)}. Mend the row or filter it out.")
    if isinstance(listed[0], list):
        raise RiffleError("Expected one chat, not a list of them. Map this function without batched=True.")
    messages = [_message(message) for message in listed]
    is_sharegpt = listed[0].get("from") is not None
    if is_sharegpt and row.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": row["system"]})
    return messages


def read_tools(row: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    tools = _parsed(row.get("tools") or [])
    tools = [_parsed(tool) for tool in tools] if isinstance(tools, list | tuple) else [tools]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise RiffleError(f"The column tools must hold a list of JSON schemas, not {reprlib.repr(row['tools'])}.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def _select(row: Mapping[str, Any], source: MessageSource) -> Any:
    if callable(source):
        return source(row)
    if source is not None and not isinstance(source, str):
        return [{**message, "content": fill(message["content"], row)} for message in source]
    names = _USUAL_COLUMNS if source is None else (source,)
    for name in names:
        if row.get(name) is not None:
            return row[name]
    raise RiffleError(
        f"The row has no value in {' or '.join(map(repr, names))}; its columns are {list(row)}. "
        "Pass messages= with a column's name or a function of the row."
    )


def _message(given: Any) -> Message:
    # Arrow gives each message the keys of all others, as nulls, and templates test for a key's presence.
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, Mapping) else {}
    if "role" not in message and "from" in message:
        speaker = message.pop("from")
        message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if message.get("role") == "function_call":
        calls = _parsed(message.pop("content", None))
        message |= {"role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]}
    if message.get("role") == "function":  # With `function_call`, OpenAI's layout from before `tool_calls`.
        message["role"] = "tool"
    if message.get("role") not in _ROLES:
        raise RiffleError(
            f"The message {reprlib.repr(given)} needs a role out of {', '.join(_ROLES)}. "
            "Pass messages= with a function that converts the row."
        )
    if calls := _parsed(message.pop("tool_calls", None)) or _parsed(message.pop("function_call", None)):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list | tuple) else [calls])]
    if "content" in message:
        message["content"] = _text(message["content"], message["role"])
    elif _may_lack_content(message, given):
        message["content"] = None if calls else ""
    else:
        raise RiffleError(
            f"The message {reprlib.repr(given)} has no content. If its text is under another key, pass messages= "
            "with a function that converts the row; else filter the row out."
        )
    return message


def _may_lack_content(message: Message, given: Mapping[str, Any]) -> bool:
    """A null system prompt or tool's result says that there is none. Other text that is missing would be learned."""
    is_null = "content" in given or "value" in given
    return any(map(message.get, _BESIDE_CONTENT)) or (is_null and message["role"] not in ("user", "assistant"))


def _text(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        return "".join(part["text"] for part in content)
    if role in ("tool", "ipython"):
        return json.dumps(content, ensure_ascii=False)
    raise RiffleError(f"A message's content must be text or a list of text parts, not {reprlib.repr(content)}.")


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise RiffleError(f"A tool call must be an object with a name and arguments, not {reprlib.repr(call)}.")
    arguments = _parsed(function.get("arguments") or {})
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _parsed(value: Any) -> Any:
    """What JSON text stands for; any other value as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value
