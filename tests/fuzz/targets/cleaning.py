"""The four filters against datatrove's. On pages of odd characters, where spaCy's words differ, only C4's lines are."""

import functools

from datatrove.data import Document
from datatrove.pipeline import filters
from fuzz_inputs import exact_strings, picked, random_seeds, text_of

from riffle.steps.clean.judge import Judgement
from riffle.steps.clean.rules import chosen_limits
from riffle.steps.clean.step import ENGLISH, stop_word_table

PEERS = {
    "gopher_repetition": filters.GopherRepetitionFilter(),
    "gopher_quality": filters.GopherQualityFilter(min_doc_words=5),
    "c4": filters.C4QualityFilter(filter_no_terminal_punct=False, min_num_sentences=-1),
    "fineweb_quality": filters.FineWebQualityFilter(),
}
LIMITS = {"gopher_quality": {"gopher_short_doc": 5}, "c4": {"too_few_sentences": False}}
BREAKS = ["\n", "\n", "\n", "\n\n", "\r\n", "\r", "\t", "\x0b", "\x1c", "\x85", "\u2028", "\xa0", "\u3000", "\n \n"]
RARE = [
    "[12]",
    "[]",
    "[edit]",
    "[citation needed]",
    "[٣]",
    "JavaScript",
    "Privacy Policy",
    "Lorem Ipsum",
    "{",
    "#",
    "•",
]
PLAIN = "The river rises in the hills and runs to sea. Farmers have built with stone, it's Größe 1,5 (see ... … - end!"
WORDS = [*(f"{word} " for word in (*PLAIN.split() * 8, *RARE, "x" * 1000, "é" * 1001)), *BREAKS * 2, "stop.\n"]
PIECES = [
    *WORDS[-45:],
    *"()[]'’\".,:-/@$°😀中ก\u0301İ\u212a\U0010ffff",
    "n't",
    "a.m.",
    "km",
    "http://",
    ".org",
    ":-)",
    "[1",
]


def seeds():
    return [bytes([number % 2, number // 2]) + seed for number, seed in enumerate(random_seeds(240, 120))]


@functools.cache
def _limits(name):
    return chosen_limits((name,), LIMITS.get(name, {}))


def _outcomes(texts, name):
    judged = Judgement(exact_strings(texts), [name], _limits(name), stop_word_table(ENGLISH))
    kept = judged.texts().to_pylist()
    return [(why, None if why else text) for why, text in zip(judged.reasons, kept, strict=True)]


def check(data, folder):
    is_odd, name, data = picked(data, [False, True], list(PEERS))
    text = text_of(data, PIECES) if is_odd else "".join(WORDS[byte % len(WORDS)] for byte in data)
    (ours,) = _outcomes([text], name)
    assert _outcomes([text[::-1], text, "", text], name)[1::2] == [ours, ours]
    if text.strip() and (name == "c4" or not is_odd):
        verdict = PEERS[name].filter(page := Document(text=text, id=""))
        theirs = (verdict[1], None) if verdict is not True else (None, page.text) if page.text else ("empty", None)
        assert ours == theirs, (name, text, ours, theirs)
    return "dropped" if ours[0] else "kept"
