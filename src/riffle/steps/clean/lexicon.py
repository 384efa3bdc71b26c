"""What the rules know of characters and words. It follows spaCy's English, for which their thresholds were chosen."""

import functools
import string
from collections.abc import Iterator, Mapping
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.kernels.buffers import padded
from riffle.kernels.characters import among, of_category, within, without_spaces
from riffle.kernels.hashing import hash_span
from riffle.kernels.jit import helper, kernel
from riffle.kernels.operations import as_int
from riffle.steps.clean.spans import SPACE

# Of a token: some character is a letter, no symbol, no punctuation; or it is one sentence mark.
LETTER, NO_SYMBOL, NO_PUNCTUATION, SENTENCE_MARK = (SPACE << n for n in range(1, 5))
LOWER, UPPER, DIGIT, QUOTE, PICTURE, OPENS, CLOSES, BEFORE_FULL_STOP, SPACELESS = (SPACE << n for n in range(5, 14))
DIGIT_OF_ANY_SCRIPT = SPACE << 14
LONGEST_EXCEPTION = 20

_QUOTES = "'\"`´‘’‚“”„,«»「」『』（）〔〕【】《》〈〉\u2329\u232a⟦⟧"
_MARKS = "…,:;!?¿¡()[]{}<>_#*&·؟،؛۔٪।。？！，、；：～"
_CURRENCIES = "$£¥฿﷼" + "".join(map(chr, range(0x20A0, 0x20C0)))
_SYMBOLS = string.punctuation + "«»´–—’“”„…∶━►、〈〉《》「」【】％（），１：；～"
# Unicode's sentence terminals, in hexadecimal.
_SENTENCE_MARKS = """21 2e 3f 589 61d-61f 6d4 700-702 7f9 837 839 83d-83e 964-965 104a-104b 1362 1367-1368 166e
1735-1736 17d4-17d6 17d9-17da 1803 1809 1944-1945 1aa8-1aab 1b5a-1b5b 1b5e-1b5f 1b7d-1b7e 1c3b-1c3c 1c7e-1c7f 203c-203d
2047-2049 2e2e 2e3c 2e53-2e54 3002 a4ff a60e-a60f a6f3 a6f7 a876-a877 a8ce-a8cf a92f a9c8-a9c9 aa5d-aa5f aaf0-aaf1 abeb
fe52 fe56-fe57 ff01 ff0e ff1f ff61 10a56-10a57 10f55-10f59 10f86-10f89 11047-11048 110be-110c1 11141-11143 111c5-111c6
111cd 111de-111df 11238-11239 1123b-1123c 112a9 1144b-1144c 115c2-115c3 115c9-115d7 11641-11642 1173c-1173e 11944 11946
11a42-11a43 11a9b-11a9c 11c41-11c42 11ef7-11ef8 11f43-11f44 16a6e-16a6f 16af5 16b37-16b38 16b44 16e98 1bc9f 1da88"""

_AFTER_DIGITS = """+ % US$ A$ C$ K M G T kb KB mb MB gb GB tb TB µg mg g kg t lb oz nm µm in ft yd ha mph kmh km/h m/s
Pa hPa mbar мг г кг нм м/с км/ч Па кПа Кб КБ кб Мб МБ мб Гб ГБ гб Тб ТБ"""
_LENGTHS = "mm cm dm m km мм см дм м км"
_ABBREVIATIONS = """Mr Mrs Ms Messrs Dr Prof Ph.D Jr St Mt Adm Gen Gov Rep Rev Sen Bros Corp Inc Ltd co Co
Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec a.m p.m e.g E.g E.G i.e I.e I.E vs v.s ä ö ü
Ak Ala Ariz Ark Calif Colo Conn D.C Del Fla Ga Ia Id Ill Ind Kan Kans Ky La Mass Md Mich Minn Miss Mo Mont N.C N.D N.H
N.J N.M N.Y Neb Nebr Nev Okla Ore Pa S.C Tenn Va Wash Wis"""
_WHOLE = """'' 's 'S ‘s 'd 'll 're 'em 'bout 'cause 'Cause 'cos …… ol' doin' goin' havin' lovin' nothin' somethin'
and/or w/o C++ <3 </3 ^_^ -_- >.< ): (: (; (= :] [: =] [= ]= :} :> :* :/ :| :0 :1 :3 :o :O :p :x :X :)) :))) :(( :()
:'( :') =/ =3 8)"""
_SPLIT = "can|not gon|na got|ta let|'s y'|all c'm|on ai|n't ai|nt i|'m i|m"
_PRONOUNS = "i you he she it we they who what when where why how there that this these those"
_AUXILIARIES = "ca could do does did had has have is are was were may might must need ought sha should wo would dare"
_NOT_CONTRACTED = "ill its hell shell shed well were whore ire is yous wes theys heve sheve itve here shere itre"


class Lexicon(NamedTuple):
    classes: NDArray[np.uint16]
    """The flags of each character."""
    exceptions: NDArray[np.uint64]
    """A table of what is cut otherwise than by rule: the offset at which each part ends, a byte for each."""
    units: NDArray[np.uint64]
    """A table of what comes off the end of a number."""


@functools.cache
def lexicon() -> Lexicon:
    lengths = map("".join, product(_LENGTHS.split(), ("", "²", "³")))
    units = dict.fromkeys([*_AFTER_DIGITS.split(), *_CURRENCIES, *lengths], 1)
    ends = {"".join(parts): bytes(accumulate(len(part.encode()) for part in parts)) for parts in _exceptions()}
    return Lexicon(_classes(), word_table({w: int.from_bytes(e, "little") for w, e in ends.items()}), word_table(units))


def _classes() -> NDArray[np.uint16]:
    spans = (span.split("-") for span in _SENTENCE_MARKS.split())
    sentence_marks = within(*((int(span[0], 16), int(span[-1], 16) + 1) for span in spans))
    caseless = of_category("Lo") | of_category("M") & within((0x590, 0xE00))
    lower, digits, pictures = of_category("Ll") | caseless, among(string.digits), of_category("So")
    edges = among(_QUOTES + _MARKS + "–—") | pictures
    masks = {
        SPACE: of_category("Z") | among("\t\n\v\f\r\x1c\x1d\x1e\x1f\x85"),
        LETTER: of_category("L"),
        NO_SYMBOL: ~(among(_SYMBOLS) | of_category("Cc") | sentence_marks),
        NO_PUNCTUATION: ~of_category("P"),
        SENTENCE_MARK: sentence_marks,
        LOWER: lower,
        UPPER: of_category("Lu") | caseless,
        DIGIT: digits,
        DIGIT_OF_ANY_SCRIPT: of_category("Nd"),
        QUOTE: among(_QUOTES),
        PICTURE: pictures,
        OPENS: edges | among("§%=" + _CURRENCIES),
        CLOSES: edges,
        BEFORE_FULL_STOP: lower | digits | among(_QUOTES + _MARKS + "%²-+|"),
        SPACELESS: without_spaces(),
    }
    return np.bitwise_or.reduce([mask * np.uint16(flag) for flag, mask in masks.items()])


def _exceptions() -> Iterator[list[str]]:
    faces = map("".join, product(":;=", ("", "-"), ")(DP"))
    abbreviations = (f"{short}." for short in (*_ABBREVIATIONS.split(), *string.ascii_lowercase))
    times = (f"{hour}|{half}" for hour in range(1, 13) for half in ("am", "pm", "a.m.", "p.m."))
    endings = [
        *product(_PRONOUNS.split(), ("'d", "'ll", "'ve", "'re", "'s", "'d|'ve")),
        *product(_AUXILIARIES.split(), ("n't", "n't|'ve")),
        *product(("could", "might", "must", "should", "would"), ("'ve",)),
    ]
    contractions = [f"{word}|{own}" for word, ending in endings for own in (ending, ending.replace("'", ""))]
    plain = {*_NOT_CONTRACTED.split(), "theses", "thoses", "thatre", "thisre", "thatve", "thisve"}
    split = [*_SPLIT.split(), *(word for word in contractions if word.replace("|", "") not in plain)]
    for word in (*_WHOLE.split(), *faces, *abbreviations):
        yield from ([word], [word.replace("'", "’")])
    for word in (*split, *map(str.capitalize, split), *times):
        yield from (word.split("|"), word.replace("'", "’").split("|"))


def word_table(values: Mapping[str, int]) -> NDArray[np.uint64]:
    """For `look_up`. No value may be 0."""
    hashes = _hash_each(*padded(pa.array(list(values), pa.large_string())))
    # Sparse, as most words that are looked up are absent.
    table = np.zeros((2, 8 << len(values).bit_length()), np.uint64)
    for key, value in zip(hashes.tolist(), values.values(), strict=True):
        slot = (key >> 40) % table.shape[1]
        while table[0, slot]:
            slot = (slot + 1) % table.shape[1]
        table[:, slot] = np.array([key, value], np.uint64)
    return table


@helper
def look_up(table: NDArray[np.uint64], key: np.uint64) -> int:
    """0 if it is absent."""
    last = np.uint64(table.shape[1] - 1)
    slot = key >> np.uint64(40) & last
    while table[0, slot] and table[0, slot] != key:
        slot = slot + np.uint64(1) & last
    return as_int(table[1, slot]) if table[0, slot] else 0


@kernel
def _hash_each(data: NDArray[np.uint8], offsets: NDArray[np.int64]) -> NDArray[np.uint64]:
    hashes, base = np.empty(len(offsets) - 1, np.uint64), as_int(data.ctypes.data)
    for row in range(len(hashes)):
        hashes[row] = hash_span(base + offsets[row], base + offsets[row + 1])
    return hashes
