import copy
import importlib.util
import json
import pickle
import subprocess
import sys
import warnings
from importlib.resources import files
from itertools import groupby
from pathlib import Path

import pytest
from chat_templates import CALLS, PROMPT, TEMPLATES, chatml, tagged, untagged
from helpers import hub_tokenizer, read_jsonl

import riffle
from riffle import sft

transformers = pytest.importorskip("transformers")

CHATML = untagged(TEMPLATES["chatml"])
CALL = {"id": "abcdef123", "type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Look it up", "parameters": {}}}


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


CHATS = [
    turns("Say yes, or else say assistant", "yes", "yes", "assistant"),
    [{"role": "system", "content": "Be brief."}, *turns("Hi", "  Hello. \n", "Again", "\n\n<b>日本語 🙂</b>")],
    turns("What ends a turn?", "A token", "And now?", "", "Well?"),
    turns("2+2?", "<think>\nadd\n</think>\n\n4", "3+3?", "6"),
    [
        *turns("Weather?"),
        {"role": "assistant", "content": "", "reasoning_content": "I should look", "tool_calls": [CALL, CALL]},
        {"role": "tool", "content": '{"sky": "clear"}'},
        {"role": "tool", "content": '{"sky": "clear"}'},
        {"role": "assistant", "content": "Clear.", "reasoning_content": "It said so"},
        *turns("And tomorrow?"),
        {"role": "assistant", "content": "Let me see.", "tool_calls": [CALL]},
    ],
    [*turns("Count", "one"), {"role": "assistant", "content": "two"}],
    [{"role": "assistant", "content": "Welcome!"}, *turns("Thanks", "Sure")],
]


def load_tokenizer(repository, **options):
    hub_tokenizer(repository)
    return transformers.AutoTokenizer.from_pretrained(repository, **options)


@pytest.fixture(scope="module")
def smol():
    return load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def roberta():
    """It adds BOS and EOS, and trims the spaces from its offsets."""
    return load_tokenizer("FacebookAI/roberta-base")


class WithoutOffsets:
    is_fast = False

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)


@pytest.fixture(scope="module")
def glaive(shared):
    return json.loads((shared / "chat/glaive_toolcall_en_demo.json").read_text(encoding="utf-8"))


def trained(row, tokenizer):
    runs = groupby(row["labels"], key=lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_trained, run in runs if is_trained]


def by_transformers(tokenizer, messages, template, tools=None):
    encoded = tokenizer.apply_chat_template(
        messages, tools=tools, chat_template=tagged(template), return_dict=True, return_assistant_tokens_mask=True
    )
    ids = encoded["input_ids"]
    labels = [token if mask else -100 for token, mask in zip(ids, encoded["assistant_masks"], strict=True)]
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels}


def with_parsed_arguments(messages):
    messages = copy.deepcopy(messages)
    for message in messages:
        message.setdefault("content", "")
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


@pytest.mark.parametrize("offsets", [True, False], ids=["offsets", "no offsets"])
@pytest.mark.parametrize("spell", [tagged, untagged])
@pytest.mark.parametrize("name", TEMPLATES)
def test_mask_equals_that_of_transformers(smol, name, spell, offsets):
    if name == "system moves to the last question" and transformers.__version__.startswith("4."):
        pytest.skip("this transformers leaves out of its mask an answer that opens the text")
    to_tokens = sft.chat(smol if offsets else WithoutOffsets(smol), chat_template=spell(TEMPLATES[name]))
    for messages in CHATS:
        expected = by_transformers(smol, messages, TEMPLATES[name], [TOOL])
        row = to_tokens({"messages": messages, "tools": [TOOL]})
        assert trained(row, smol) == trained(expected, smol)
        assert row == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_real_chats_get_the_mask_of_transformers(smol, shared, name):
    rows = read_jsonl(shared / "chat/gsm8k_chat_train.jsonl")[:40]
    rows += read_jsonl(shared / "chat/stock_toolcall_training.jsonl")[:40]
    pairs = read_jsonl(shared / "chat/orca_dpo_pairs_validation.jsonl")[:40]
    rows += [{"messages": pair["input"]["messages"] + pair["preferred_output"]} for pair in pairs]
    rows.append({"messages": json.loads((shared / "chat/pydicom__pydicom-1458.traj").read_bytes())["history"]})
    to_tokens = sft.chat(smol, chat_template=untagged(TEMPLATES[name]))
    for row in rows:
        messages = with_parsed_arguments(row["messages"])
        assert to_tokens(row) == by_transformers(smol, messages, TEMPLATES[name], row.get("tools"))


def test_tags_keep_their_control_of_white_space(smol):
    template = (
        "{% for m in messages %}\n  {{ m.role }}:\n  {% if m.role == 'assistant' %}\n    {% generation %}\n"
        "{{ m.content }}<|im_end|>  {%- endgeneration -%}  \n  {% else %}\n{{ m.content }}\n  {% endif %}\n{% endfor %}"
    )
    messages = turns("a", "b", "c", "d")
    assert sft.chat(smol, chat_template=template)({"messages": messages}) == by_transformers(smol, messages, template)


def test_the_tokenizers_own_template_is_used(smol):
    messages = turns("Capital of France?", "Paris", "Of Italy?", "Rome")
    row = sft.chat(smol)({"messages": messages})
    assert row["input_ids"] == smol.apply_chat_template(messages, return_dict=True)["input_ids"]
    assert trained(row, smol) == ["Paris<|im_end|>", "Rome<|im_end|>"]


def test_a_turn_is_trained_on_its_own_end_token_not_eos(smol):
    row = sft.chat(smol, chat_template=untagged(chatml("{{ m.content }}", "<file_sep>")))({"messages": turns("a", "b")})
    assert trained(row, smol) == ["b<file_sep>"]


def test_a_call_keeps_a_tag_that_begins_like_the_generation_prompt(smol):
    answer = "{{ '<cot>' if loop.last }}{{ m.content }}" + CALLS
    template = chatml(answer, after=PROMPT + "{{ '<cot>' if add_generation_prompt }}")
    messages = [*turns("Weather?"), {"role": "assistant", "tool_calls": [CALL]}, *turns("Well?", "Clear")]
    row = sft.chat(smol, chat_template=untagged(template))({"messages": messages})
    assert trained(row, smol) == ['<call>weather {"city": "Zürich"}</call><|im_end|>', "Clear<|im_end|>"]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "deepseekv3", "gptoss"])
def test_published_templates_train_on_the_assistants_words_alone(smol, name):
    trl = importlib.util.find_spec("trl")
    path = trl and Path(trl.origin).parent / f"chat_templates/{name}.jinja"
    if not path or not path.exists():
        pytest.skip(f"needs the template {name} that TRL ships")
    messages = [
        *turns("QUESTION"),
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "content": "RESULT"},
        {"role": "assistant", "content": "First"},
        *turns("QUESTION", "Second"),
    ]
    row = sft.chat(smol, chat_template=path.read_text(encoding="utf-8"))({"messages": messages})
    call, first, second = trained(row, smol)
    assert "Zürich" in call and '\\"' not in call and "First<" in first and "Second<" in second
    assert not any(word in call + first + second for word in ("QUESTION", "RESULT", "user"))


@pytest.mark.parametrize("written", ["call.function.arguments | tojson", "call.function.arguments", "'' + ARGS + ''"])
def test_arguments_that_are_json_text_are_not_encoded_twice(smol, written):
    written = written.replace("ARGS", "call.function.arguments")
    template = untagged(chatml("{{ m.content }}{% for call in m.tool_calls %}{{ " + written + " }}{% endfor %}"))
    call = {"function": {"name": "weather", "arguments": '{"city": "Zürich", "hourly": true}'}}
    row = {"messages": [*turns("Weather?"), {"role": "assistant", "content": None, "tool_calls": [call]}]}
    before = copy.deepcopy(row)
    labelled = trained(sft.chat(smol, chat_template=template)(row), smol)
    assert labelled == ['{"city": "Zürich", "hourly": true}<|im_end|>']
    assert row == before


def test_sharegpt_trains_on_answers_and_calls_but_not_observations(smol, glaive):
    def expected(turn):
        if turn["from"] == "gpt":
            return turn["value"] + "<|im_end|>"
        call = json.loads(turn["value"])
        return f"<call>{call['name']} {json.dumps(call['arguments'], ensure_ascii=False)}</call><|im_end|>"

    to_tokens = sft.chat(smol, chat_template=CHATML)
    for source in glaive:
        row = to_tokens(source)
        own = [turn for turn in source["conversations"] if turn["from"] in ("gpt", "function_call")]
        assert [text.lstrip() for text in trained(row, smol)] == [expected(turn).lstrip() for turn in own]
        text = smol.decode(row["input_ids"])
        assert all(f'"function": {{"name": "{tool["name"]}"' in text for tool in json.loads(source["tools"] or "[]"))


def test_calls_are_not_lost_in_a_template_without_them(smol):
    messages = [*turns("Weather?"), {"role": "assistant", "tool_calls": [CALL]}]
    with pytest.warns(UserWarning, match="no place for tool calls"):
        row = sft.chat(smol)({"messages": messages})
    assert trained(row, smol) == ['{"name": "weather", "arguments": {"city": "Zürich"}}<|im_end|>']


def test_messages_come_from_a_column_a_function_or_format_strings(smol):
    parts = [{"type": "text", "text": "Wh"}, {"type": "text", "text": "o?"}]
    row = {"q": "Who?", "a": ["Me"], "talk": [{**m, "tool_calls": None} for m in turns(parts, "Me")]}
    expected = sft.chat(smol)({"messages": turns("Who?", "Me")})
    for source in ("talk", lambda row: turns(row["q"], row["a"][0]), turns("{q}", "{a[0]}")):
        assert sft.chat(smol, messages=source)(row) == expected


def test_a_template_that_hides_its_turns_is_an_error_not_a_wrong_mask(smol):
    template = "{% for m in messages %}{{ m.content | upper }}\n{% endfor %}"
    with pytest.raises(riffle.RiffleError, match="leaves out the user's text in message 0"):
        sft.chat(smol, chat_template=template)({"messages": turns("a", "b")})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, r"columns are \['text'\]"),
        ({"messages": []}, "list of messages"),
        ({"messages": [{"from": "robot", "value": "a"}]}, "robot"),
        ({"messages": turns([{"type": "image"}], "a")}, "text parts"),
        ({"conversations": [{"from": "function_call", "value": "{oops"}]}, "oops"),
        ({"messages": turns("a", "b"), "tools": "none"}, "tools"),
    ],
)
def test_a_malformed_chat_is_named(smol, row, message):
    with pytest.raises(riffle.RiffleError, match=message):
        sft.chat(smol)(row)


def test_options_that_cannot_work_are_refused_at_once(smol, roberta):
    for make, message in [
        (lambda: sft.chat(roberta), "no chat template"),
        (lambda: sft.chat("gpt2"), "AutoTokenizer"),
        (lambda: sft.chat(smol, max_length=0), "max_length"),
        (lambda: sft.chat(smol, messages=3), "messages must be"),
        (lambda: sft.completion(smol, prompt="{question"), "no format string"),
        (lambda: sft.completion(smol, prompt="{}"), "name a column"),
    ]:
        with pytest.raises(riffle.RefusedError, match=message):
            make()


@pytest.mark.parametrize("offsets", [True, False], ids=["offsets", "no offsets"])
@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [("Answer: ", "Paris", " Paris"), ("Answer:\n\n", "Paris", "Paris"), ("Par", "is", "Paris"), ("Answer: ", "", "")],
)
def test_a_token_across_the_boundary_is_trained_on(smol, offsets, prompt, answer, expected):
    row = sft.completion(smol if offsets else WithoutOffsets(smol))({"prompt": prompt, "completion": answer})
    assert row["input_ids"] == [*smol.encode(prompt + answer), smol.eos_token_id]
    assert trained(row, smol) == [expected + smol.eos_token]


def test_every_squad_answer_is_trained_on_whole(smol, roberta, shared):
    options = {"prompt": "Context: {context} Question: {question} Answer: ", "completion": "{answers[text][0]}"}
    for tokenizer in (smol, roberta):
        fast, slow = sft.completion(tokenizer, **options), sft.completion(WithoutOffsets(tokenizer), **options)
        for source in read_jsonl(shared / "squad-dev.jsonl.gz")[::40]:
            row = fast(source)
            assert [text.lstrip() for text in trained(row, tokenizer)] == [
                source["answers"]["text"][0] + tokenizer.eos_token
            ]
            assert slow(source) == row


def test_a_tokenizer_written_in_python_works():
    tokenizer = transformers.ByT5Tokenizer()
    row = sft.chat(tokenizer, chat_template=untagged(TEMPLATES["only eos is special"]))({"messages": CHATS[0]})
    assert trained(row, tokenizer) == ["yes END</s>", "assistant END</s>"]
    assert trained(sft.completion(tokenizer)({"prompt": "é: ", "completion": "ü"}), tokenizer) == ["ü</s>"]


def test_there_is_one_bos_and_one_eos(roberta):
    expected = roberta.encode("Q: A")
    for prompt, answer in [("Q: ", "A"), ("<s>Q: ", "A</s>")]:
        assert sft.completion(roberta)({"prompt": prompt, "completion": answer})["input_ids"] == expected
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    row = sft.chat(roberta, chat_template=template)({"messages": turns("Q", "A")})
    assert roberta.decode(row["input_ids"]) == "<s>Q</s>A</s>"
    assert trained(row, roberta) == ["A</s>"]


@pytest.mark.parametrize("answers", [{"text": []}, {"text": [None]}, {"text": [float("nan")]}, None])
def test_a_missing_value_is_never_trained_on_as_none(smol, answers):
    with pytest.raises(riffle.RiffleError, match=r"no value for \{answers\[text\]\[0\]\}"):
        sft.completion(smol, "Q", "{answers[text][0]}")({"answers": answers})


def test_shifted_labels_are_the_next_tokens(smol):
    source = {"prompt": "One two three", "completion": " four five six"}
    plain = sft.completion(smol)(source)
    for length in (None, 4):
        row = sft.completion(smol, shift_labels=True, max_length=length)(source)
        assert row["input_ids"] == plain["input_ids"][:-1][:length]
        assert row["labels"] == plain["labels"][1:][:length]
        assert len(row["attention_mask"]) == len(row["labels"])


def test_a_row_without_labels_is_reported_also_from_the_cache(smol, cache):
    sources = [{"prompt": "word " * (20 if i == 9 else 1), "completion": "yes"} for i in range(10)]
    with pytest.warns(sft.NoLabelsWarning, match="max_length=8"):
        first = list(riffle.load(sources).map(sft.completion(smol, max_length=8)))
    assert len(first[9]["input_ids"]) == 8
    again = riffle.load(sources).map(sft.completion(smol, max_length=8))
    with pytest.warns(sft.NoLabelsWarning, match="1 of the 10 rows"):
        sft.collate(smol)(list(again))
    assert again.cache_info().misses == 0
    with pytest.warns(sft.NoLabelsWarning, match="no assistant turn"):
        sft.chat(smol)({"messages": turns("Anyone?")})


def test_other_options_miss_the_cache_and_a_pickled_copy_hits(smol, cache):
    source = riffle.load([{"messages": turns("a", "b c d e f")}])
    whole = source.map(sft.chat(smol, chat_template=CHATML))[0]
    assert source.map(sft.chat(smol, chat_template=CHATML, max_length=12))[0]["labels"] == whole["labels"][:12]
    copied = source.map(pickle.loads(pickle.dumps(sft.chat(smol, chat_template=CHATML))))
    assert copied[0] == whole
    assert copied.cache_info().hits == 1


def test_collate_masks_padding_by_position_and_leaves_rows_alone(smol):
    pytest.importorskip("torch")
    assert smol.pad_token_id == smol.eos_token_id
    rows = [{"id": "x", **sft.completion(smol)({"prompt": "Q:", "completion": a})} for a in (" a", " a b c")]
    before = copy.deepcopy(rows)
    with warnings.catch_warnings():
        warnings.simplefilter("error", sft.NoLabelsWarning)
        batch = pickle.loads(pickle.dumps(sft.collate(smol)))(rows)
    assert rows == before
    assert {name: tensor[0].tolist() for name, tensor in batch.items()} == {
        "input_ids": rows[0]["input_ids"] + [smol.eos_token_id] * 2,
        "attention_mask": [1, 1, 1, 1, 0, 0],
        "labels": [-100, -100, *smol.encode(" a"), smol.eos_token_id, -100, -100],
    }
    with pytest.raises(riffle.RiffleError, match="Map the dataset"):
        sft.collate(smol)([{"text": "a"}])


@pytest.mark.parametrize("shift", [False, True])
def test_show_prints_the_runs_and_no_escape_codes(smol, capsys, shift):
    sft.show(sft.completion(smol, shift_labels=shift)({"prompt": "\x1b[2J Où?\n", "completion": "Paris"}), smol)
    ignored, labelled = capsys.readouterr().out.splitlines()
    assert ignored.startswith("ignored") and ignored.endswith(r"'\x1b[2J Où?\n'")
    assert labelled.split() == ["trained", "2", "'Paris<|im_end|>'"]


def test_importing_loads_neither_torch_nor_transformers():
    code = "import sys, riffle.sft; print({'torch', 'transformers', 'mistral_common'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.fixture(scope="module", params=["tekken_240911.json", "tokenizer.model.v1", "*.model.v3", "*.model.v7"])
def mistral(request):
    pytest.importorskip("mistral_common")
    if not request.param.endswith(".json"):
        pytest.importorskip("sentencepiece")
    backend = getattr(transformers, "MistralCommonBackend", None) or transformers.MistralCommonTokenizer  # Before 5.
    return backend(next((files("mistral_common") / "data").glob(request.param)))


def test_mistral_chats_have_the_ids_of_its_fine_tuning_mode(mistral):
    oracle = type(mistral)(mistral._tokenizer_path, "finetuning")
    messages = [{"role": "system", "content": "Be brief."}, *turns("Say yes </s>", "yes", "yes", "No [/INST] 🙂")]
    row = sft.chat(mistral)({"messages": messages})
    assert row["input_ids"] == oracle.apply_chat_template(messages, return_dict=True)["input_ids"]
    assert [text.lstrip("▁ ").replace("▁", " ")[:10] for text in trained(row, mistral)] == ["yes</s>", "No [/INST]"]
    # What it is given to answer is exactly what is masked before the last turn.
    prompt = mistral.apply_chat_template(messages[:-1], return_dict=True)["input_ids"]
    assert row["labels"][len(prompt) - 1 :] == [-100, *row["input_ids"][len(prompt) :]]
    if str(mistral._tokenizer_path).endswith("v1"):
        return
    result = {"role": "tool", "content": "clear", "tool_call_id": CALL["id"]}
    messages = [*turns("Weather?"), {"role": "assistant", "tool_calls": [CALL]}, result, turns("", "Clear")[1]]
    row = sft.chat(mistral)({"messages": messages, "tools": [TOOL]})
    assert row["input_ids"] == oracle.apply_chat_template(messages, tools=[TOOL], return_dict=True)["input_ids"]
    call, answer = trained(row, mistral)
    assert call.startswith("[TOOL_CALLS]") and call.endswith("]</s>") and answer.lstrip("▁ ") == "Clear</s>"


def test_mistral_takes_real_tool_calls_whatever_their_ids(mistral, glaive, shared):
    rows = glaive[:60] + read_jsonl(shared / "chat/stock_toolcall_training.jsonl")[:20]
    if str(mistral._tokenizer_path).endswith("v1"):
        rows = [row | {"tools": None} for row in glaive[:60] if "function_call" not in json.dumps(row)]
    for source in rows:
        speakers = [m.get("from") or m["role"] for m in source.get("conversations") or source["messages"]]
        labels = sft.chat(mistral)(source)["labels"]
        assert labels.count(mistral.eos_token_id) == sum(s in ("gpt", "function_call", "assistant") for s in speakers)


def test_mistral_completions_have_one_bos_and_the_whole_answer(mistral):
    row = sft.completion(mistral)({"prompt": "Answer: ", "completion": "Paris"})
    text = mistral.encode("Answer: Paris", add_special_tokens=False)
    assert row["input_ids"] == [mistral.bos_token_id, *text, mistral.eos_token_id]
    assert row["labels"] == [-100] * (len(row["labels"]) - 2) + row["input_ids"][-2:]


@pytest.mark.parametrize("keys", [("from", "content"), ("role", "value")])
def test_the_two_layouts_may_be_mixed(smol, keys):
    plain = turns("Hi", "Hello")
    mixed = [dict(zip(keys, message.values(), strict=True)) for message in plain]
    assert sft.chat(smol)({"messages": mixed}) == sft.chat(smol)({"messages": plain})


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "text": "Hello"},
        {"role": "assistant", "content": None},
        {"from": "gpt", "value": None, "tool_calls": []},
        {"role": "system", "parts": ["Be brief."]},
    ],
)
def test_a_message_whose_text_is_not_found_is_never_trained_on_as_empty(smol, message):
    with pytest.raises(riffle.RiffleError, match="has no content"):
        sft.chat(smol)({"messages": [*turns("Hi"), message]})


def test_the_older_layout_of_calls_reads_as_the_newer(smol):
    def row(call, result):
        messages = [*turns("Weather?"), {"role": "assistant", **call}, {"role": result, "content": "Clear"}]
        return sft.chat(smol, chat_template=CHATML)({"messages": messages})

    function = CALL["function"]
    assert row({"function_call": function}, "function") == row({"tool_calls": [{"function": function}]}, "tool")


@pytest.mark.parametrize(
    "body",
    [
        "{% if m.content is string %}{{ m.content }}{% else %}CALLS{% endif %}",
        "{{ m.content }}CALLS",
        "{{ '' + m.content }}CALLS",
        "{{ m.content.strip() }}CALLS",
    ],
)
def test_a_call_without_content_is_written_whatever_the_template_makes_of_null(smol, body):
    calls = "{% for call in m.tool_calls %}call {{ call.function.arguments | tojson }}{% endfor %}"
    to_tokens = sft.chat(smol, chat_template=untagged(chatml(body.replace("CALLS", calls))))
    row = to_tokens({"messages": [*turns("Weather?"), {"role": "assistant", "content": None, "tool_calls": [CALL]}]})
    assert trained(row, smol) == ['call {"city": "Zürich"}<|im_end|>']


def test_a_list_is_not_trained_on_as_python_prints_it_unless_that_is_asked_for(smol):
    row = {"prompt": turns("Hi"), "completion": ["a", "b"]}
    with pytest.raises(riffle.RiffleError, match=r"not text.*sft\.chat"):
        sft.completion(smol)(row)
    assert trained(sft.completion(smol, "List:", " {completion!r}")(row), smol) == [" ['a', 'b']<|im_end|>"]


@pytest.mark.parametrize("make", [sft.chat, sft.completion])
def test_mapping_in_batches_is_refused_by_name(smol, cache, make):
    rows = riffle.load([{"messages": turns("Hi", "Hello"), "prompt": "Hi", "completion": "Hello"}])
    with pytest.raises(riffle.RiffleError, match="batched=True"):
        rows.map(make(smol), batched=True)[0]
