"""The spans that a template's own `{% generation %}` tags enclose."""

import functools
import re

from riffle.dataset.sft.labels import Span
from riffle.errors import RiffleError

_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
# Unicode keeps this character for a program's internal use.
_EDGE = "\ufdd0generation\ufdd0"


@functools.lru_cache(maxsize=16)
def with_visible_tags(template: str) -> str | None:
    """The template with tags that print an edge, or None if it has no tags.

    transformers gives their places only as a token mask, and only for tokenizers with offsets.
    """

    def replace(tag: re.Match[str]) -> str:
        before, is_end, after = tag.groups()
        # Block tags on both sides keep the control of white space, and `with` the scope of variables.
        if is_end:
            return f"{{%{before} if true %}}{_EDGE}{{% endif %}}{{% endwith {after}%}}"
        return f"{{%{before} with %}}{{% if true %}}{_EDGE}{{% endif {after}%}}"

    visible, count = _TAG.subn(replace, template)
    return visible if count else None


def split_at_edges(rendered: str) -> tuple[str, list[Span]]:
    pieces = rendered.split(_EDGE)
    if len(pieces) % 2 == 0:
        raise RiffleError("The chat template left a {% generation %} block midway. Pass a chat_template without that.")
    spans, position = [], 0
    for number, piece in enumerate(pieces):
        if number % 2:
            spans.append((position, position + len(piece)))
        position += len(piece)
    return "".join(pieces), spans
