"""Render Markdown for a terminal, without losing any of the text."""

from markdown_it import MarkdownIt
from rich.console import Console
from rich.markdown import Markdown

# These rules would drop text (tags, link definitions, images), or decode it into characters that were never checked.
_PARSER = MarkdownIt("commonmark", {"html": False}).disable(["reference", "image", "entity", "autolink"])


def render_markdown(text: str, *, colour: bool) -> str:
    """`text` must hold no control characters."""
    document = Markdown("", hyperlinks=False)
    document.parsed = _PARSER.parse(text)
    for block in document.parsed:
        for token in block.children or ():
            if token.type == "softbreak":  # Most documents are not Markdown, and mean their line breaks.
                token.type = "hardbreak"
    console = Console(force_terminal=colour, color_system="auto" if colour else None, markup=False, emoji=False)
    with console.capture() as captured:
        console.print(document)
    return captured.get().rstrip("\n")
