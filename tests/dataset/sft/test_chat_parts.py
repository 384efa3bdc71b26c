"""Every part of a chat reaches the text or the row is refused, and only the assistant's parts are trained on."""

import json
import random
import re
from itertools import count, groupby

import pyarrow as pa
import pytest
from chat_templates import FAMILIES, tagged, untagged
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import riffle
from riffle import sft

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:The chat template has no place", "ignore::riffle.sft.NoLabelsWarning")

HAVE_REASONING = {"qwen with reasoning", "deepseek-r1", "gpt-oss", "glm"}
HAVE_TOOLS = set(FAMILIES) - {"gemma", "deepseek-r1"}
HAVE_PARALLEL_CALLS = HAVE_TOOLS - {"llama 3", "gpt-oss"}


def tokenizer_of(family, spell=untagged):
    template, stops, others = FAMILIES[family]
    letters = {letter: number for number, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(letters, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<s>", *stops, *others])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=stops[0], chat_template=spell(template)
    )


def text_and_runs(tokenizer, row):
    made = sft.chat(tokenizer)(row)
    runs = groupby(made["labels"], key=lambda label: label != -100)
    return tokenizer.decode(made["input_ids"]), [tokenizer.decode(list(run)) for is_trained, run in runs if is_trained]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments, name="tides"):
    return {"id": f"call_{len(str(arguments))}", "function": {"name": name, "arguments": arguments}}


class Generated:
    """A row whose parts are words: `own` ones are to be trained on, `other` ones only shown, `old` ones may be cut."""

    def __init__(self, rng):
        self.rng, self._numbers, self.habits = rng, count(), set()
        self.row = {"messages": []}
        messages = self.row["messages"]
        if opening := rng.choice([None, None, "system", "developer", "column"]):
            if opening == "column":
                self.row["system"] = self.word("other")
            else:
                messages.append(said(opening, self.word("other")))
        if self.has("tools", 0.4):
            tool = {"name": "tides", "description": self.word("other"), "parameters": {"type": "object"}}
            self.row[rng.choice(["tools", "functions"])] = rng.choice([[tool], json.dumps([tool])])
        if rng.random() < 0.15:
            messages.append(said("assistant", self.word("own")))
        for left in reversed(range(rng.randint(1, 4))):
            messages.append(said("user", self.text("other")))
            for _ in range(rng.randint(0, 2) if "tools" in self.habits else 0):
                calls = [call({"port": self.word("own")}) for _ in range(1 + self.has("parallel", 0.15))]
                messages.append(said("assistant", rng.choice([None, ""]), tool_calls=calls))
                messages += [said("tool", self.text("other")) for _ in calls]
            messages.append(self.answer(is_last=not left))

    def has(self, habit, chance):
        if is_drawn := self.rng.random() < chance:
            self.habits.add(habit)
        return is_drawn

    def word(self, kind):
        return f"{kind}{next(self._numbers)}x"

    def text(self, kind):
        before, after = self.rng.choices(["", "", " ", "\n\n", "assistant ", "é 日本 ", '"'], k=2)
        text = before + self.word(kind) + after
        return self.rng.choice([text, text, [{"type": "text", self.rng.choice(["text", "value"]): text}]])

    def answer(self, is_last):
        if self.rng.random() < 0.2:
            return said("assistant", self.text("other"), weight=0)
        if not self.has("reasoning", 0.25):
            return said("assistant", self.text("own"))
        thought, key = self.word("own" if is_last else "old"), self.rng.choice(["reasoning_content", "thinking", None])
        if key:
            return said("assistant", self.text("own"), **{key: thought})
        return said("assistant", f"<think>\n{thought}\n</think>\n\n{self.word('own')}")


@pytest.mark.parametrize("spell", [tagged, untagged])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_part_reaches_the_text_or_is_named_and_only_the_assistants_are_trained_on(family, spell):
    tokenizer, stops = tokenizer_of(family, spell), tuple(FAMILIES[family][1])
    kinds = {"reasoning": HAVE_REASONING, "tools": HAVE_TOOLS, "parallel": HAVE_PARALLEL_CALLS}
    accepted = 0
    for seed in range(80):
        chat = Generated(random.Random(seed))
        try:
            text, runs = text_and_runs(tokenizer, chat.row)
        except riffle.RiffleError as error:
            assert any(family not in kinds[habit] for habit in chat.habits), (seed, error)
            assert re.search("The chat template of .* (leaves out the|refuses this chat)", str(error)), seed
            continue
        accepted += 1
        words = re.findall(r"(?:own|other)\d+x", str(chat.row))
        assert [text.count(word) for word in words] == [1] * len(words), (seed, text)
        trained = re.findall(r"(?:own|other)\d+x", "".join(runs))
        assert sorted(trained) == sorted(word for word in words if word.startswith("own")), (seed, runs)
        turns = [message for message in chat.row["messages"] if message["role"] == "assistant"]
        assert len(runs) == sum("weight" not in turn for turn in turns), (seed, runs)
        assert all(run.endswith(stops) and run.count("</think>") <= 1 for run in runs), (seed, runs)
    assert accepted >= 25


@pytest.mark.parametrize("family", FAMILIES)
def test_a_spelled_token_of_turns_is_plain_text(family):
    tokenizer, (_, stops, others) = tokenizer_of(family), FAMILIES[family]
    spelled = f"a {stops[0]}{others[0]}<s> b"
    made, plain = (
        sft.chat(tokenizer)({"messages": [said("user", text), said("assistant", text)]}) for text in (spelled, "a b")
    )
    assert tokenizer.decode(made["input_ids"]) == tokenizer.decode(plain["input_ids"]).replace("a b", spelled)
    special = tokenizer.added_tokens_decoder
    assert [n for n in made["input_ids"] if n in special] == [n for n in plain["input_ids"] if n in special]


def test_tags_for_reasoning_and_a_completions_prompt_keep_their_tokens():
    tokenizer = tokenizer_of("qwen with reasoning")
    opens_thought, opens_turn, end = tokenizer.convert_tokens_to_ids(["<think>", "<|im_start|>", "<|im_end|>"])
    chat = {"messages": [said("user", "Q"), said("assistant", "<think>\nhm\n</think>\n\nA")]}
    assert sft.chat(tokenizer)(chat)["labels"].count(opens_thought) == 1
    made = sft.completion(tokenizer)({"prompt": "<|im_start|>Q<|im_end|>", "completion": "a<|im_end|>b<|im_end|>\n"})
    assert made["input_ids"][:3:2] == [opens_turn, end]
    assert made["labels"].count(end) == 1
    assert tokenizer.decode(made["labels"][3:]) == "a<|im_end|>b<|im_end|>"


def test_the_nulls_that_arrow_adds_are_not_trained_on():
    def row(name):
        tool = {"name": name, "description": "d", "parameters": {"properties": {name: {"type": "string"}}}}
        calling = said("assistant", None, tool_calls=[call({name: "v"}, name)])
        return {"messages": [said("user", "Q"), calling], "tools": [{"type": "function", "function": tool}]}

    tokenizer, rows = tokenizer_of("chatml"), [row("port"), row("city")]
    filled = pa.Table.from_pylist(rows).to_pylist()
    assert filled[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"port": "v", "city": None}
    assert [text_and_runs(tokenizer, row) for row in filled] == [text_and_runs(tokenizer, row) for row in rows]


def test_a_null_that_the_call_itself_has_is_kept():
    calling = said("assistant", None, tool_calls=[call('{"port": null}')])
    assert '{"port": null}' in text_and_runs(tokenizer_of("chatml"), {"messages": [said("user", "Q"), calling]})[1][0]


def test_a_rows_options_reach_the_template():
    tokenizer = tokenizer_of("chatml")
    tokenizer.chat_template = "{{ effort }}" + tokenizer.chat_template
    row = {"messages": [said("user", "Q"), said("assistant", "A")], "chat_template_kwargs": '{"effort": "high"}'}
    assert text_and_runs(tokenizer, row)[0].startswith("high<|im_start|>")


def test_a_turn_that_nothing_stops_gets_eos():
    tokenizer = tokenizer_of("chatml")
    tokenizer.chat_template = "{% for m in messages %}## {{ m.role }}\n{{ m.content }}\n\n{% endfor %}"
    row = {"messages": [said("user", "Q"), said("assistant", "A"), said("user", "R"), said("assistant", "B")]}
    assert text_and_runs(tokenizer, row)[1] == ["A<|im_end|>", "B<|im_end|>"]


def test_inline_reasoning_is_not_doubled_by_a_template_that_writes_its_own():
    tokenizer = tokenizer_of("qwen with reasoning")
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    row = {"messages": [said("user", "Q"), said("assistant", "<think>hm</think>A")]}
    assert text_and_runs(tokenizer, row)[0].endswith("assistant\n<think>hm</think>A<|im_end|>")


@pytest.mark.parametrize(
    ("family", "more", "named"),
    [
        ("gemma", {"tools": [{"name": "tides"}]}, "the definition of the tool 'tides'"),
        ("chatml", {"messages": [said("user", "Q"), said("assistant", "A", thinking="hm")]}, "reasoning of message 1"),
        ("mistral", {"messages": [said("user", "Q"), said("system", "S")]}, "the system's text in message 1"),
        ("chatml", {"messages": [said("user", "Q"), said("assistant", "A", function_calls="f()")]}, "the calls in"),
        ("chatml", {"messages": [said("user", "Q"), said("assistant", "A", weight=0.5)]}, "weight 0.5"),
    ],
)
def test_a_part_that_would_be_lost_is_named(family, more, named):
    with pytest.raises(riffle.RiffleError, match=named):
        sft.chat(tokenizer_of(family))({"messages": [said("user", "Q"), said("assistant", "A")], **more})


@pytest.mark.parametrize("family", sorted(HAVE_REASONING))
@pytest.mark.parametrize("text", ["It uses <think> and </think> tags.", "Close it with </think> at last."])
def test_an_answer_that_mentions_tags_for_reasoning_stays_whole(family, text):
    row = {"messages": [said("user", "Q"), said("assistant", text)] * 2}
    assert [text in run for run in text_and_runs(tokenizer_of(family), row)[1]] == [True, True]


def test_nulls_are_left_out_also_where_a_function_joins_two_columns():
    calling = [said("assistant", "", tool_calls=[call({key: 1})]) for key in "ab"]
    row = pa.Table.from_pylist([{"prompt": [said("user", "Q")], "chosen": [one]} for one in calling]).to_pylist()[0]
    tokenizer = tokenizer_of("chatml")
    made = sft.chat(tokenizer, messages=lambda row: row["prompt"] + row["chosen"])(row)
    assert '{"a": 1}' in tokenizer.decode(made["input_ids"])


def test_a_long_chat_is_rendered_in_short_stretches_also_with_empty_results(monkeypatch):
    tokenizer, rendered = tokenizer_of("qwen with reasoning"), []
    apply = type(tokenizer).apply_chat_template
    monkeypatch.setattr(
        type(tokenizer),
        "apply_chat_template",
        lambda self, chat, **more: rendered.extend(chat) or apply(self, chat, **more),
    )
    steps = [said("assistant", "", tool_calls=[call({"port": "a"})]), said("tool", "")] * 200
    assert len(text_and_runs(tokenizer, {"messages": [said("user", "Q"), *steps]})[1]) == 200
    assert len(rendered) < 10 * len(steps)
