"""Chat templates with the habits of real ones. « and » enclose what should be trained on."""

CALLS = (
    "{% for call in m.tool_calls or [] %}<call>{{ call.function.name }} {{ call.function.arguments | tojson }}</call>"
    "{% endfor %}"
)
TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
LAST_USER = (
    "{% set last = namespace(user=-1) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}"
)
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def chatml(answer, end="<|im_end|>", before="", after=PROMPT):
    return (
        before + TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}«" + answer + end + "»{% else %}{{ m.content }}<|im_end|>{% endif %}"
        "{{ '\\n' }}{% endfor %}" + after
    )


PLAIN = "{{ m.content }}" + CALLS
TEMPLATES = {
    "chatml": chatml(PLAIN),
    "trims": chatml("{{ m.content | trim }}" + CALLS),
    "no generation prompt": chatml(PLAIN, after=""),
    "eos after the chat": chatml(PLAIN, after=PROMPT + "{% if not add_generation_prompt %}<|endoftext|>{% endif %}"),
    "own end for calls": chatml(PLAIN, end="{{ '<file_sep>' if m.tool_calls else '<|im_end|>' }}"),
    "own end for the last turn": chatml(PLAIN, end="{{ '<file_sep>' if loop.last else '<|im_end|>' }}"),
    "two closing tokens": chatml(PLAIN, end="<file_sep><|im_end|>"),
    "prompt opens a thought": chatml(PLAIN, after=PROMPT + "{% if add_generation_prompt %}<think>\n{% endif %}"),
    "reasoning only at the end": chatml(
        "{% if loop.index0 > last.user %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
        "{{ m.content.split('</think>')[-1].lstrip() }}" + CALLS,
        before=LAST_USER,
    ),
    "system moves to the last question": (
        LAST_USER + TOOLS + "{% for m in messages %}{% if m.role == 'user' %}[Q]"
        "{% if loop.index0 == last.user and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/Q]\n{% elif m.role == 'tool' %}[R]{{ m.content | tojson }}[/R]\n"
        "{% elif m.role == 'assistant' %}«" + PLAIN + "<|im_end|>»{% endif %}{% endfor %}"
    ),
    "only eos is special": (
        "{{ tools | tojson if tools }}{% for m in messages %}## {{ m.role }}\n"
        "{% if m.role == 'assistant' %}«" + PLAIN + " END{{ eos_token }}»"
        "{% else %}{{ m.content }}{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}## assistant\n{% endif %}"
    ),
}


# The layouts of published families. Each has the tokens that a model of it stops at, and its other special tokens.
_EACH = "{% for m in messages %}"
_JSON_CALL = '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
_EACH_CALL = "{% for call in m.tool_calls or [] %}"
_ANSWER = "{{ (m.content or '').split('</think>')[-1].lstrip() }}"
_THOUGHT = (
    "{% set inline = (m.content or '').split('</think>') %}"
    "{% set thought = m.reasoning_content or (inline[0].split('<think>')[-1] if inline | length > 1 else '') %}"
)
_ALTERNATES = (
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate') }}{% endif %}"
)
FAMILIES = {
    "chatml": (chatml("{{ m.content or '' }}" + CALLS), ["<|im_end|>"], ["<|im_start|>"]),
    "llama 3": (
        "{{ bos_token }}{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
        "{% set messages = messages[1:] if messages[0].role == 'system' else messages %}"
        "<|start_header_id|>system<|end_header_id|>\n\nToday: {{ strftime_now('%d %b %Y') }}\n\n{{ system }}<|eot_id|>"
        "{% if tools %}<|start_header_id|>user<|end_header_id|>\n\n{{ tools | tojson }}\n\n{{ messages[0].content }}"
        "<|eot_id|>{% set messages = messages[1:] %}{% endif %}" + _EACH + "<|start_header_id|>"
        "{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>\n\n{% if m.tool_calls %}"
        "{% set call = m.tool_calls[0] %}«" + _JSON_CALL + "<|eom_id|>»{% elif m.role == 'assistant' %}"
        "«{{ m.content | trim }}<|eot_id|>»{% else %}{{ m.content | trim }}<|eot_id|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
        ["<|eot_id|>", "<|eom_id|>"],
        ["<|start_header_id|>", "<|end_header_id|>"],
    ),
    "mistral": (
        LAST_USER + "{{ bos_token }}" + _EACH + "{% if m.role == 'user' %}"
        "{% if tools and loop.index0 == last.user %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
        "[INST]{% if loop.index0 == last.user and messages[0].role == 'system' %}{{ messages[0].content }}\n\n"
        "{% endif %}{{ m.content }}[/INST]{% elif m.tool_calls %}«[TOOL_CALLS]" + _EACH_CALL + _JSON_CALL
        + "{% if call.id | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}{% endfor %}"
        "</s>»{% elif m.role == 'assistant' %}«{{ m.content }}</s>»"
        "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]{% endif %}{% endfor %}",
        ["</s>"],
        ["[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"],
    ),
    "gemma": (
        "{{ bos_token }}{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
        "{% for m in messages[1 if system else 0:] %}" + _ALTERNATES + "<start_of_turn>"
        "{% if m.role == 'assistant' %}model\n«{{ m.content | trim }}<end_of_turn>»{% else %}user\n"
        "{{ system if loop.first }}{{ m.content | trim }}<end_of_turn>{% endif %}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
        ["<end_of_turn>"],
        ["<start_of_turn>"],
    ),
    "qwen with reasoning": (
        LAST_USER + TOOLS + _EACH + "{% if m.role == 'assistant' %}" + _THOUGHT + "<|im_start|>assistant\n«"
        "{% if loop.index0 > last.user and (loop.last or thought) %}<think>\n{{ thought | trim }}\n</think>\n\n"
        "{% endif %}" + _ANSWER + _EACH_CALL + "<tool_call>" + _JSON_CALL + "</tool_call>{% endfor %}<|im_end|>»"
        "{% elif m.role == 'tool' %}<|im_start|>user\n<tool_response>{{ m.content }}</tool_response><|im_end|>"
        "{% else %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}" + PROMPT,
        ["<|im_end|>"],
        ["<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>"],
    ),
    "deepseek-r1": (
        "{{ bos_token }}{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}" + _EACH
        + "{% if m.role == 'user' %}<｜User｜>{{ m.content }}{% elif m.role == 'assistant' %}<｜Assistant｜>«"
        "{% if m.content is none %}<｜tool▁calls▁begin｜>" + _EACH_CALL + _JSON_CALL + "{% endfor %}"
        "<｜tool▁calls▁end｜>{% else %}" + _ANSWER + "{% endif %}<｜end▁of▁sentence｜>»"
        "{% elif m.role == 'tool' %}<｜tool▁output▁begin｜>{{ m.content }}<｜tool▁output▁end｜>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<｜Assistant｜><think>\n{% endif %}",
        ["<｜end▁of▁sentence｜>"],
        ["<｜User｜>", "<｜Assistant｜>", "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<think>", "</think>"],
    ),
    "gpt-oss": (
        "<|start|>system<|message|>Date: {{ strftime_now('%Y-%m-%d') }}<|end|>"
        "{% set told = messages[0].role in ('system', 'developer') %}{% if told or tools %}"
        "<|start|>developer<|message|>{{ messages[0].content if told }}{{ tools | tojson if tools }}<|end|>{% endif %}"
        + _EACH + "{% if m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>"
        "{% elif m.role == 'tool' %}<|start|>functions.tool to=assistant<|message|>{{ m.content | tojson }}<|end|>"
        "{% elif m.role == 'assistant' %}<|start|>assistant«{% if m.thinking and loop.last %}"
        "<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}{% if m.tool_calls %}"
        " to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary<|message|>"
        "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>{% else %}<|channel|>final<|message|>{{ m.content }}"
        "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endif %}»{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        ["<|return|>", "<|call|>", "<|end|>"],
        ["<|start|>", "<|message|>", "<|channel|>"],
    ),
    "glm": (
        LAST_USER + "[gMASK]<sop>{% if tools %}<|system|>\n{{ tools | tojson }}{% endif %}" + _EACH
        + "{% if m.role == 'assistant' %}" + _THOUGHT + "<|assistant|>«{{ '\n' }}<think>"
        "{{ thought | trim if loop.index0 > last.user }}</think>\n" + _ANSWER + _EACH_CALL + "<tool_call>" + _JSON_CALL
        + "</tool_call>{% endfor %}»{% else %}<|{{ 'observation' if m.role == 'tool' else m.role }}|>\n{{ m.content }}"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}",
        ["<|endoftext|>", "<|user|>", "<|observation|>"],
        ["[gMASK]", "<sop>", "<|system|>", "<|assistant|>", "<think>", "</think>", "<tool_call>", "</tool_call>"],
    ),
}  # fmt: skip


def tagged(template):
    return template.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")


def untagged(template):
    return template.replace("«", "{% if true %}").replace("»", "{% endif %}")
