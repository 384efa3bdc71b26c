"""Numbers as the page words them."""

from riffle.inspect.report.tally import BYTES, WORDS


def percent(part: float, whole: float) -> str:
    """Only none is 0%, and only all is 100%."""
    if not part or part == whole:
        return "100%" if part else "0%"
    share = 100 * float(part) / float(whole)
    return "<0.1%" if share < 0.05 else ">99.9%" if 99.95 <= share < 100 else f"{share:.1f}%"


def number(value: float) -> str:
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e9 else f"{value:.3g}".replace("e-0", "e-").replace("e+0", "e+")


def compact(count: int) -> str:
    for suffix, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= 0.9995 * scale:
            return f"{number(count / scale)}{suffix}"
    return f"{count:,}"


def size(bytes_: int) -> str:
    for suffix, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if bytes_ >= 0.9995 * scale:
            return f"{number(bytes_ / scale)} {suffix}"
    return f"{bytes_} B"


def unit_of(length_column: str) -> str:
    """`gpt2_token_count` gives "gpt2 tokens"."""
    if length_column == BYTES:
        return BYTES
    return "words" if length_column == WORDS else f"{length_column.removesuffix('token_count')[:-1]} tokens".strip()
