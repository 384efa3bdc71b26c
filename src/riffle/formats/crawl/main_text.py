"""A page's main text, by resiliparse."""

import re
from collections import Counter
from functools import cache
from importlib import import_module
from types import ModuleType

import numpy as np

from riffle.errors import import_extra

# resiliparse takes time with the square of the depth: 10 s for 20,000 levels. Browsers flatten at this one.
_DEEPEST = 512
_TAG = re.compile(
    r"<!--.*?(?:-->|\Z)|<(script|style|textarea)\b.*?(?:</\1|\Z)|<(/?)([a-z][^\s/<>]*)(?:[\s/][^<>]*)?>",
    re.IGNORECASE | re.DOTALL,
)
_NEED_NO_END = re.compile(
    "area|base|br|col|embed|hr|img|input|link|meta|param|source|track|wbr|a|p|li|dd|dt|option|td|th|tr|tbody"
)
_INLINE = ("b", "i", "u", "em", "strong", "span", "font", "small", "big")


def extractor_version() -> str:
    from importlib.metadata import version

    _extractor()
    return version("resiliparse")


@cache
def _extractor() -> ModuleType:
    import_extra("resiliparse", "crawl", "Taking the text out of a WARC file's HTML, which --no-extract would leave,")
    return import_module("resiliparse.extract.html2text")


def main_text(html: str) -> str:
    return _extractor().extract_plain_text(_flattened(html) if _may_be_deep(html) else html, main_content=True)


def _may_be_deep(html: str) -> bool:
    """Tags that need no end make this an overestimate."""
    data = np.frombuffer(html.encode(), np.uint8)
    is_end = data[np.flatnonzero(data[:-1] == ord("<")) + 1] == ord("/")
    depths = np.cumsum(1 - 2 * is_end)
    return bool((depths - np.minimum.accumulate(depths)).max(initial=0) > _DEEPEST)


def _flattened(html: str) -> str:
    """Without the tags that lie too deep. Their text stays."""
    opened, counts = list[str](), Counter[str]()

    def kept(tag: re.Match[str]) -> str:
        name = (tag[3] or "").lower()
        if not name or _NEED_NO_END.fullmatch(name) or (tag[2] and not counts[name]):
            return tag[0]
        if tag[2]:
            while (last := opened.pop()) != name:
                counts[last] -= 1
            counts[name] -= 1
            depth = len(opened)
        else:
            depth = len(opened)
            # In HTML itself, `<div/>` stays open.
            if not (tag[0].endswith("/>") and (name == "svg" or counts["svg"] or counts["math"])):
                opened.append(name)
                counts[name] += 1
        return tag[0] if depth < _DEEPEST else "" if name in _INLINE else "<p>"

    return _TAG.sub(kept, html)
