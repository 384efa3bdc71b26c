"""Find e-mail addresses, outward from each at sign. No stretch of text is looked at from more than two of them."""

import re
from collections.abc import Iterator

PLACEHOLDER = "email@example.com"

# Scripts with spaces between words, with their accents: Latin to Sinhala, Georgian, and more Latin and Greek.
_LETTER = "A-Za-zÀ-ÖØ-öø-ɏ\u0300-\u0559\u0560-\u0588\u05d0-\u05ea\u0620-\u0669\u066e-\u06d3\u06f0-\u06ff"
_LETTER += "\u0900-\u0963\u0966-\u0dff\u10a0-\u10ff\u1e00-\u1fff\uff21-\uff3a\uff41-\uff5a"
_WORD = f"{_LETTER}0-9\uff10-\uff19"
# Thai, kana, Han and Hangul. Their words touch an address, so they belong to it only where nothing else does.
_UNSPACED = "\u0e01-\u0e4e\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7a3"
_UNSPACED_ENDINGS = "中国|中國|公司|网络|网址|在线|广告|香港|台灣|台湾|澳門|新加坡|日本|コム|みんな|한국|닷컴|ไทย"
_JOINERS = "._%+'\u2019&*$~\\-"

_NAME_BACKWARDS = re.compile(
    rf"[#{_JOINERS}]{{0,64}}[{_WORD}](?:[{_WORD}{_JOINERS}]*[{_WORD}])?"
    rf"|[{_UNSPACED}]{{1,64}}(?:[{_WORD}{_JOINERS}]*[{_WORD}])?"
    r'|"[\w.][\w .]{0,62}\w"'
    r"|\}[\w. -]{1,40}(?:[,|][\w. -]{1,40}){1,20}\{"
)
# What looks like the start of a name, but belongs to the text before it: an ellipsis, or an escape as in code and URLs.
_LEAD = re.compile(rf"(?:.*\.\.\.|.*%(?:20|22|2[CF]|3[ACDF])|(?<=\\)(?:[nrt]|u00[0-9a-f]{{2}}))(?=[{_WORD}])")
_LABEL = rf"(?:[{_WORD}][{_WORD}_-]{{0,62}}|[{_UNSPACED}][{_UNSPACED}0-9-]{{0,20}})"
_DOT = r"(?:[.\uff0e]|&#0*46;|&#[xX]0*2[eE];)"
_DOMAIN = re.compile(
    rf"(?:{_LABEL}{_DOT}){{1,20}}?(?:(?:[{_WORD}][{_WORD}_-]{{0,62}}{_DOT}){{0,20}}"
    rf"(?:(?i:xn--)[A-Za-z0-9-]+|(?i:mp[34])\b|[{_LETTER}]{{2,}})|(?:{_UNSPACED_ENDINGS})[{_LETTER}]*)"
    r"|\[(?:[0-9]{1,3}(?:\.[0-9]{1,3}){3}|IPv6:[0-9A-Fa-f:.]{2,45})\]"
)
# None is a top-level domain.
_FILE_ENDING = re.compile(
    r"\.(?:a?png|jpe?g|gif|svgz?|webp|avif|heic|ico|bmp|tiff?|psd|eps|pdf|[cm]?js|jsx|tsx?|s?css|json|xml|ya?ml|html?"
    r"|php|aspx?|txt|csv|log|docx?|xlsx?|mp[34]|webm|wav|woff|ttf|t?gz|tar|jar|exe|dll|rb|service|socket|timer)$",
    re.IGNORECASE,
)
_USUAL_ENDING = re.compile(
    rf"[.\uff0e](?:com|org|net|edu|gov|info|(?!rc)[a-z]{{2}}|{_UNSPACED_ENDINGS})$", re.IGNORECASE
)
# As in pkg@1.2.3-beta.next and logo@2x.zip.
_VERSION_OR_SCALE = re.compile(r"v?[0-9]+\.[0-9x]+[.-]|[0-9](?:\.[0-9]+)?x\b")
_NEXT_SENTENCE = re.compile(r"(?<=\.(?:com|org|net|edu|gov))\.[A-Z][a-z]{2,}$")
_IN_WORD = re.compile(f"[{_WORD}]")
_SIGN = re.compile("@|\uff20|%40|&(?:amp;)?(?:#0*64|#[xX]0*40|commat);")


def find_emails(text: str) -> Iterator[tuple[int, int, str]]:
    """The start, end and placeholder of each."""
    done, last_end = 0, None
    for at, after in _signs(text):
        end = _domain_end(text, after, is_doubtful=not _IN_WORD.match(text, at - 1))
        name = _NAME_BACKWARDS.match(text[done:at][::-1]) if end else None
        if end and name and not (name[0] == "tig" and text.startswith(":", end)):  # git@host:repository
            lead = _LEAD.match(text, at - name.end(), at)
            start = lead.end() if lead else at - name.end()
            # Two placeholders that touch would read as another address.
            yield start, end, " " * (start == last_end) + PLACEHOLDER
            after = last_end = end
        done = after


def _signs(text: str) -> Iterator[tuple[int, int]]:
    """A search for one character is many times as fast as one for a pattern."""
    if "\uff20" in text or "%40" in text or "&" in text:
        yield from (sign.span() for sign in _SIGN.finditer(text))
        return
    at = -1
    while (at := text.find("@", at + 1)) >= 0:
        yield at, at + 1


def _domain_end(text: str, start: int, is_doubtful: bool) -> int | None:
    """None if no domain starts there. What may be a handle, a file's name or a version needs a usual ending."""
    if not (found := _DOMAIN.match(text, start)):
        return None
    domain = whole = _NEXT_SENTENCE.sub("", found[0])
    while ending := _FILE_ENDING.search(domain):
        domain = domain[: ending.start()]
    is_doubtful = is_doubtful or domain != whole or bool(_VERSION_OR_SCALE.match(domain))
    return None if is_doubtful and not _USUAL_ENDING.search(domain) else start + len(domain)
