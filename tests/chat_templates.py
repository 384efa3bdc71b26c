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
        LAST_USER + "{% for m in messages %}{% if m.role == 'user' %}[Q]"
        "{% if loop.index0 == last.user and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/Q]\n{% elif m.role == 'tool' %}[R]{{ m.content | tojson }}[/R]\n"
        "{% elif m.role == 'assistant' %}«" + PLAIN + "<|im_end|>»{% endif %}{% endfor %}"
    ),
    "no special tokens": (
        "{% for m in messages %}## {{ m.role }}\n{% if m.role == 'assistant' %}«" + PLAIN + " END»"
        "{% else %}{{ m.content }}{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}## assistant\n{% endif %}"
    ),
}


def tagged(template):
    return template.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")


def untagged(template):
    return template.replace("«", "{% if true %}").replace("»", "{% endif %}")
