"""Plain text is read where the user asks for it, as it was saved."""

import gzip
import json

import forms
import pytest
from helpers import cli, multiset, read_rows

import riffle

pytestmark = pytest.mark.usefixtures("cache")

BOOK = "Съешь же ещё этих мягких французских булок.\n\n  Погода сегодня хорошая, и мы идём гулять в парк.\n \nКонец\n"
LINES = [{"text": line} for line in BOOK.split("\n") if line.strip()]


@pytest.fixture
def read(tmp_path):
    return lambda data, name="a.txt", **reading: forms.read(forms.write(tmp_path, {name: data}) / name, **reading)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1251"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_text_is_the_same_however_it_was_saved(read, encoding, line_end):
    data = BOOK.replace("\n", line_end).encode(encoding)
    assert read(data) == read(gzip.compress(data), "a.TXT.gz") == ([{"text": BOOK}], [])
    assert read(data, lines=True) == (LINES, [])


@pytest.mark.parametrize(
    "text",
    [
        "[Chapter 1]\nIt began.",
        "[\nA bracket.\n]",
        "[1]\n[2]",
        "{Verse}\nIt began.",
        '{"Hello," she said}\n',
        '{"a": 1}\nis JSON,\nand this is not.',
        "<html> is a tag.",
        "Hello,world",
        "Hello,world\nIt was dark, and cold.\n",
        "ORCHARDS of Kent",
        "WARC/1.0 is a format.",
        "Access denied.",
        "42",
        "A stray \0 byte.",
    ],
)
def test_a_text_that_only_begins_like_data_is_a_text(read, text):
    assert read(text.encode()) == ([{"text": text}], [])


@pytest.mark.parametrize("lines", [False, True])
@pytest.mark.parametrize("spell", [lambda rows: "\n".join(map(json.dumps, rows)), lambda r: json.dumps(r, indent=2)])
def test_json_under_the_name_of_a_text_stays_json(read, spell, lines):
    rows = [{"text": 'A "long" one. ' * 9000, "n": -1.5e30}, {"text": "Two", "n": None}]
    assert read(spell(rows).encode(), lines=lines) == (rows, [])


def test_bad_lines_do_not_make_jsonl_a_text(read):
    rows, (error,) = read(b'a warning\n{"text": "a"}\n{"text": "b"}\n', skip=True)
    assert rows == [{"text": "a"}, {"text": "b"}] and error.place == "line 1"


def test_a_table_under_the_name_of_a_text_stays_a_table(read):
    assert read(b"id\ttext\n1\tOne\n")[0] == [{"id": "1", "text": "One"}]
    assert read(b"word,n\na,1\nb,2\nc,3\n")[0][0] == {"word": "a", "n": "1"}
    assert read(b"id\ttext\n", lines=True)[0] == [{"text": "id\ttext"}]


def test_text_is_read_only_where_it_is_asked_for(tmp_path, out):
    files = {"a.txt": BOOK.encode(), "b/c.txt.gz": gzip.compress(b"Two"), "empty.txt": b"", "blank.txt": b" \n"}
    folder = forms.write(tmp_path / "in", files | {"LICENSE.txt": b"Free."})
    for source, include in ((folder, None), (folder / "*", None), (folder, "a*"), (folder, "*.gz")):
        with pytest.raises(riffle.DataError, match=r"plain text.*--include '\*.txt'"):
            riffle.load(source, include=include)
    assert list(riffle.load(folder / "*.txt")) == list(riffle.load(folder / "a.txt")) == [{"text": BOOK}]
    assert list(riffle.load(folder / "a.txt", lines=True)) == LINES
    summary = riffle.shuffle(folder, out, include="*.txt*")
    assert (summary.files_empty, summary.records_passed_over) == (["empty.txt"], {"blank file": 1})
    assert multiset(read_rows(out)) == multiset({"text": text} for text in (BOOK, "Two", "Free."))
    assert "--lines is new" in cli("shuffle", folder, out, "--include", "*.txt*", "--lines", status=2).stderr
    assert json.loads(cli("inspect", folder / "a.txt", "--lines", "-i", -1, "--json").stdout) == LINES[-1]


def test_a_source_has_its_own_lines(tmp_path, out):
    path = str(forms.write(tmp_path / "in", {"a.txt": BOOK.encode("cp1251")}) / "a.txt")
    sources = {"whole": {"path": path, "lines": False}, "parts": {"path": path}}
    summary = riffle.build({"source": sources}, out, lines=True)
    assert {name: own["rows_out"] for name, own in summary.groups.items()} == {"whole": 1, "parts": len(LINES)}
    assert summary.repairs == {"texts_read_as_cp1251": 2}


@pytest.mark.parametrize(
    ("data", "cause", "kept"),
    [
        (gzip.compress(b"One\nTwo")[:-4], "cut short", 1),
        (b"One\nTw" + bytes(99), "zero bytes", 1),
        ("Один\n".encode() + b"\xff\n", "line 2: not valid UTF-8", 1),
        ("One\nTwo".encode("utf-16-le"), "UTF-16 without", 0),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS", 0),
        (b"\x89PNG\0\0\1", "binary data", 0),
    ],
)
def test_a_damaged_text_is_bad_input(read, data, cause, kept):
    for lines in (False, True):
        with pytest.raises(riffle.DataError, match=cause):
            read(data, lines=lines)
        rows, errors = read(data, lines=lines, skip=True)
        assert (len(rows), len(errors)) == (kept * lines, 1)


def test_a_text_over_the_limit_is_refused(read):
    with pytest.raises(riffle.DataError, match="--max-record, or pass --lines"):
        read(b"A line.\n" * 200_000, max_record=1 << 20)
