"""Any bytes as a table give rows or an error. What `csv` writes under a plain header is read back, or refused."""

import csv
import io

import forms
from fuzz_inputs import picked, spelled, text_of

from riffle.errors import RiffleError

PIECES = [*',;\t|"\n\r\0 ', "\r\n", '""', ", ", "text", "Text", "sep=;", "\ufeff", "é", "²", "٣", "2024", "1.5", "col1"]
PIECES += ["https://a.org", "A whole sentence here.", "\x85", "\u2028", "9" * 4400]
RAW_PIECES = [*map(str.encode, PIECES), b"\xe9", b"\xff\xfe", "Привет".encode("cp1251")]
HEADERS = [None, None, ["id", "text"], ["text", "url", "n"], ["text"], ["a", "b"]]
OPTIONS = [{}, {}, {"skip": True}, {"header": "first"}, {"header": "none"}, {"header": "a,b"}, {"quotes": "text"}]


def seeds():
    yield b"\x041\0\0a\rb"  # A cell of a TSV that is quoted only for its carriage return.
    for number, (name, data) in enumerate(forms.OTHER_FORMS.items()):
        if name.endswith((".csv", ".tsv")):
            yield bytes([0, number, 0, number]) + data[:200].rpartition(b"\n")[0]
    for number in range(48):
        yield (
            bytes([2 + number % 4, number // 4, number // 16, 0]) + b'1~One, two~x~"Hi," she said~3~a\nb~4~c\td~5~~e;f~'
        )


def check(data, folder):
    header, delimiter, quoting, options, data = picked(
        data, HEADERS, ",\t;|", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL], OPTIONS
    )
    path = folder / ("a.tsv" if delimiter == "\t" else "a.csv")
    if header:
        cells = text_of(data, PIECES).replace("\0", "").split("~")
        rows = list(zip(*[iter(cells)] * len(header), strict=False))
        csv.writer(text := io.StringIO(newline=""), delimiter=delimiter, quoting=quoting).writerows([header, *rows])
    path.write_bytes(text.getvalue().encode() if header else spelled(data, RAW_PIECES))
    try:
        found, _ = forms.read(path, **({} if header else options))
    except RiffleError:
        return "refused"
    if header:
        # Files that were joined repeat their header after a byte order mark.
        rows = [row for row in rows if (any(row) or len(row) == 1) and "\ufeff" not in row[0]]
        found = [row for row in found if "\ufeff" not in next(iter(row.values()))]
        assert found == [dict(zip(header, row, strict=True)) for row in rows], (text.getvalue(), found)
    return "equal" if header else "read"
