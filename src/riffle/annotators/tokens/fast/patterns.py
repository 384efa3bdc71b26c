"""The patterns by which gigatoken can split words. It looks at little else, so the rest is checked here."""

from riffle.annotators.tokens.fast.config import NotCoveredError, Settings, require

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

LLAMA_3 = rf"{_CONTRACTION}|{_BEFORE}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
QWEN_2 = LLAMA_3.replace("{1,3}", "")
_QWEN_3_5 = rf"{_CONTRACTION}|{_BEFORE}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_LLAMA_4 = (
    rf"{_BEFORE}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_BEFORE}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_TEKKEN = _LLAMA_4.replace(f"{_CONTRACTION}?", "").replace("{1,3}", "")
# These have the ends of lines as they are, and not as escapes.
DEEPSEEK_3 = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
_MATCHING_ALL = [[LLAMA_3], [QWEN_2], [_QWEN_3_5], [_LLAMA_4], [_TEKKEN]]


def known_splitting(members: list[Settings]) -> Settings:
    """The pre-tokenizers as one, spelled as gigatoken expects."""
    *splits, last = members
    require(last["add_prefix_space"] is False and last.get("use_regex", True) == (not splits))
    if not splits:
        return last
    written = [_escaped(_pattern(split)) for split in splits]
    patterns = next((known for known in [*_MATCHING_ALL, DEEPSEEK_3] if list(map(_escaped, known)) == written), [])
    ways = {(split.get("behavior"), split.get("invert")) for split in splits}
    # OLMo drops what lies between the matches, which is nothing.
    require(patterns and (ways == {("Isolated", False)} or (ways == {("Removed", True)} and patterns in _MATCHING_ALL)))
    isolating = [
        {"type": "Split", "pattern": {"Regex": one}, "behavior": "Isolated", "invert": False} for one in patterns
    ]
    return {"type": "Sequence", "pretokenizers": [*isolating, last]}


def _pattern(split: Settings) -> str:
    match split:
        case {"type": "Split", "pattern": {"Regex": str(pattern)}}:
            return pattern
    raise NotCoveredError


def _escaped(pattern: str) -> str:
    return pattern.replace("\r", r"\r").replace("\n", r"\n")
