"""Chats for the `mistral_common` back end, which builds tokens message by message and has no template."""

import re
from typing import Any

from riffle.dataset.sft.conversation import Message
from riffle.dataset.sft.labels import Span
from riffle.errors import RiffleError

_CALL_ID = re.compile(r"[a-zA-Z0-9]{9}")


def is_backend(tokenizer: Any) -> bool:
    return hasattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer")


def tokenize_chat(tokenizer: Any, messages: list[Message], tools: Any) -> tuple[list[int], list[Span]]:
    from mistral_common.protocol.instruct.request import ChatCompletionRequest

    encoder = tokenizer.tokenizer.instruct_tokenizer
    request: Any = ChatCompletionRequest.from_openai(messages=_with_call_ids(messages), tools=tools)
    # Not through `apply_chat_template`, whose default mode refuses a chat that ends with an answer.
    request = tokenizer.tokenizer._instruct_request_normalizer.from_chat_completion_request(request)
    ids = list(encoder.encode_instruct(request).tokens)
    _, last_user = encoder.find_first_last_user(request)
    spans, end = [], 0
    for index, message in enumerate(request.messages):
        if message.role == "assistant" and (own := encoder.encode_assistant_message(message, index < last_user)):
            # No text encodes to EOS, so the next one closes this turn.
            end = ids.index(encoder.tokenizer.eos_id, end) + 1
            if ids[end - len(own) : end] != own:
                raise RiffleError(f"Cannot find message {index} in mistral_common's tokens. Try another version of it.")
            spans.append((end - len(own), end))
    return ids, spans


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Mistral's ids are nine letters or digits. Others are replaced, and results without one answer in order."""
    renamed: dict[str | None, str] = {}
    unanswered: list[str] = []
    result, count = [], 0
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                given, count = call.get("id"), count + 1
                renamed[given] = given if _CALL_ID.fullmatch(str(given)) else f"call{count:05}"
                calls.append({**call, "id": renamed[given]})
            message, unanswered = {**message, "tool_calls": calls}, [call["id"] for call in calls]
        elif message["role"] == "tool":
            given = message.get("tool_call_id")
            if given is None and not unanswered:
                raise RiffleError("A tool's result follows no call. Give it a tool_call_id, or filter the row out.")
            answered = unanswered[0] if given is None else renamed.get(given, given)
            message, unanswered = {**message, "tool_call_id": answered}, [i for i in unanswered if i != answered]
        result.append(message)
    return result
