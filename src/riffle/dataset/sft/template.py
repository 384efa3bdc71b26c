"""A chat template, with the form in which it wants its messages."""

import contextlib
import json
import re
import warnings
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from riffle.dataset.sft import parts
from riffle.dataset.sft.conversation import REASONING, REASONING_KEYS, Conversation, Message
from riffle.dataset.sft.generation_tags import with_visible_tags
from riffle.dataset.sft.tokens import ControlTokens, added_tokens, document_tokens
from riffle.errors import RiffleError

_PROBE_NAME = "probe4f9c"
_PROBE = {_PROBE_NAME: "a"}
_QUESTION, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": "."}
_THOUGHT = {"role": "assistant", "content": f"{parts.OPENS_THOUGHT}.{parts.CLOSES_THOUGHT}."}
_CALL = {"id": "abcdef123", "type": "function", "function": {"name": "f", "arguments": _PROBE}}
_OF_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
# Those around calls and results, which a chat without any does not show.
_OF_TURNS = re.compile(
    r"^\W+(eom(_id)?|observation|tool(_results|▁outputs?▁\w+)?|ipython|call|return|system|developer)\W+$", re.IGNORECASE
)
_READS_REASONING = re.compile(rf"[.'\"]({'|'.join(REASONING_KEYS)})\b")
_EMPTY_THOUGHT = re.compile(rf"(<think>\s*)?(</think>\s*)?(?={re.escape(parts.HIDDEN_OPENING)})")
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_NOT_FOR_THE_TEMPLATE = {"tokenize", "add_generation_prompt", "continue_final_message", "chat_template", "conversation"}


def control_tokens(tokenizer: Any, chat_template: str | None) -> ControlTokens:
    """Those that open or close a turn or a document. Tags for reasoning and calls are not among them."""
    text, added = "", added_tokens(tokenizer)
    for opening in ([], [{"role": "system", "content": "."}]):
        for ending in ([], [_QUESTION]):
            with contextlib.suppress(RiffleError):
                template = Template(tokenizer, chat_template, Conversation([], None, {}), None)
                text += template.render([*opening, _QUESTION, _ANSWER, _QUESTION, _ANSWER, *ending], bool(ending))
    of_turns = [
        token for token in added if (token in text and not _OF_REASONING.search(token)) or _OF_TURNS.match(token)
    ]
    return ControlTokens(tuple(sorted({*of_turns, *document_tokens(tokenizer)})))


class Template:
    """For one chat, whose tools and options it has."""

    def __init__(self, tokenizer: Any, chosen: str | None, chat: Conversation, today: str | None) -> None:
        self._tokenizer, self._tools, self._options = tokenizer, chat.tools, dict(chat.options)
        self._source = tokenizer.get_chat_template(chosen, chat.tools)
        if today:
            day = datetime.fromisoformat(today)
            self._source = _NOW.sub(lambda call: json.dumps(day.strftime(call[2])), self._source)
        self._tagged = with_visible_tags(self._source)
        self.has_tags = self._tagged is not None
        self.name = (
            "The chat_template that was passed"
            if chosen
            else f"The chat template of {tokenizer.name_or_path or 'the tokenizer'}"
        )
        if misplaced := _NOT_FOR_THE_TEMPLATE.intersection(self._options):
            raise RiffleError(
                f"chat_template_kwargs has {min(misplaced)!r}, which is no variable of a template. Remove it."
            )

    def fit(self, messages: list[Message]) -> tuple[list[Message], str]:
        """As `parts.checked` gives them."""
        roles = {
            role: usual for role, usual in (("developer", "system"), ("ipython", "tool")) if role not in self._source
        }
        messages = [{**message, "role": roles.get(message["role"], message["role"])} for message in messages]
        messages = list(map(parts.with_mentions_hidden, messages))
        has_tags_for_thought = parts.CLOSES_THOUGHT in self._source
        apart = list(map(parts.thought_as_field, messages)) if _READS_REASONING.search(self._source) else messages
        if apart != messages and (not has_tags_for_thought or self._doubles_thought()):
            messages = apart
        if (asked := parts.with_question_first(messages)) != messages and self._takes_greeting_for_question():
            messages = asked
        if any("tool_calls" in message for message in messages) and not self._forms_of_calls:
            warnings.warn(
                "The chat template has no place for tool calls, so they are written as JSON in the assistant's text. "
                "Pass a chat_template that renders tools and tool_calls.",
                stacklevel=2,
            )
            messages = list(map(_calls_in_content, messages))
        repairs: list[parts.Repair] = [parts.with_last_thought_as_field]
        if "think>" in self._source or parts.CLOSES_THOUGHT in self._tokenizer.get_added_vocab():
            repairs.append(parts.with_last_thought_hidden)
        repairs.append(_with_call_ids_if_possible)
        return parts.checked(messages, self._tools, lambda m, tools: self.render(m, False, tools), self.name, repairs)

    def render(self, messages: Sequence[Message], prompted: bool, tools: Any = None) -> str:
        text = self._apply([self._in_its_form(message) for message in messages], prompted, tools)
        # Where the template writes reasoning of its own, that is empty.
        return _EMPTY_THOUGHT.sub("", text) if parts.HIDDEN_OPENING in text else text

    def _apply(self, messages: list[Message], prompted: bool = False, tools: Any = None) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools or self._tools,
                chat_template=self._tagged or self._source,
                add_generation_prompt=prompted,
                tokenize=False,
                **self._options,
            )
        except Exception as error:  # A template may raise anything.
            raise RiffleError(f"{self.name} raised {type(error).__name__}: {error}. Pass another.") from error

    def _in_its_form(self, message: Message) -> Message:
        if REASONING in message:
            message = message | dict.fromkeys(REASONING_KEYS, message[REASONING])
        if "tool_calls" not in message:
            return message
        forms, content = self._forms_of_calls, message["content"]
        if not content and content not in forms:
            content = "" if content is None else None
        return _with_arguments({**message, "content": content}, forms.get(content or "") or next(iter(forms.values())))

    @cached_property
    def _forms_of_calls(self) -> dict[str | None, Callable[[Any], Any]]:
        """For each kind of empty content with which it writes a call as JSON, once: how it wants the arguments.

        Most templates take them as an object, and would quote JSON text. Some print or join them instead.
        """
        forms, texts = dict[str | None, Callable[[Any], Any]](), dict[str | None, str]()
        for content in ("", None):
            for convert in (_as_text, _as_given):
                with contextlib.suppress(RiffleError):
                    message = _with_arguments({"role": "assistant", "content": content, "tool_calls": [_CALL]}, convert)
                    text = self._apply([_QUESTION, message])
                    if _PROBE_NAME in text and (convert is _as_text or repr(_PROBE) not in text):
                        forms[content], texts[content] = convert, text
        if len(texts) == 2 and texts[None].count("None") > texts[""].count("None"):
            del forms[None]
        return forms

    def _doubles_thought(self) -> bool:
        """Whether it writes a block of reasoning before one that the content has."""
        with contextlib.suppress(RiffleError):
            return self._apply([_QUESTION, _THOUGHT]).count(parts.CLOSES_THOUGHT) > 1
        return False

    def _takes_greeting_for_question(self) -> bool:
        """As Llama's does when it has tools."""
        with contextlib.suppress(RiffleError):
            return self._apply([_ANSWER, _QUESTION]) == self._apply([{**_ANSWER, "role": "user"}, _QUESTION])
        return False


def _with_call_ids_if_possible(messages: list[Message]) -> list[Message]:
    with contextlib.suppress(RiffleError):
        return parts.with_call_ids(messages)
    return messages


def _as_given(value: Any) -> Any:
    return value


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    calls = [
        {**call, "function": {**call["function"], "arguments": convert(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


def _calls_in_content(message: Message) -> Message:
    calls = [_as_text(call["function"]) for call in message.get("tool_calls", ())]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": "\n".join(filter(None, [message["content"], *calls]))}
