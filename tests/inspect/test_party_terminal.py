"""`party` as a process: in a pipe, and on a pseudo-terminal."""

import os
import pty
import re
import select
import subprocess
import sys
import termios

import pytest
from helpers import write_jsonl

START = "import sys; from riffle.cli.party import main; status = main(); {}; sys.exit(status)"
PARTY = [sys.executable, "-c", START.format("pass")]
PROMPT = b"q to quit]"
STYLE = re.compile(r"\x1b\[[0-9;]*m")


def on_terminal(words, keys, **variables):
    """What the terminal gets, with one key typed at each prompt."""
    ours, theirs = pty.openpty()
    before = termios.tcgetattr(theirs)
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "200", "NO_COLOR": "", **variables}
    process = subprocess.Popen([*PARTY, *map(str, words)], stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    shown, typed = b"", 0
    try:
        while process.poll() is None or select.select([ours], [], [], 0)[0]:
            if select.select([ours], [], [], 0.02)[0]:
                shown += os.read(ours, 1 << 16)
            if shown.count(PROMPT) > typed:
                os.write(ours, keys[typed].encode())
                typed += 1
        assert (process.returncode, typed) == (0, len(keys)), shown
        assert termios.tcgetattr(theirs) == before
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
    return shown.decode().replace("\r\n", "\n")


def test_enter_shows_each_record_once_before_any_repeats_and_q_quits(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"id": f"row{number}"} for number in range(4)])
    first_round, second_round = on_terminal([file, "-I"], "\r\n\r\rq").split("they now repeat")
    assert sorted(re.findall(r"row\d", first_round)) == ["row0", "row1", "row2", "row3"]
    assert len(re.findall(r"row\d", second_round)) == 1


def test_markdown_is_rendered_but_markup_and_escape_codes_print_as_text(tmp_path):
    kept = ["[red]x[/red] :smile:", "<b>tag</b> &#x202e;", "<http://a.b/%1b[2J>", "![alt](picture.png)", "[a]: b"]
    text = "\n\n".join(["**strong** words\nsecond line", "\x1b[2J", "[link](http://c.d/e)", *kept])
    file = write_jsonl(tmp_path / "a.jsonl", [{"messages": [{"role": "user", "content": text}]}])
    shown = on_terminal([file, "-I"], "q")
    plain = STYLE.sub("", shown)
    assert "\x1b[1mstrong" in shown and "\nsecond line" in plain and "\x1b" not in plain
    assert all(part in plain for part in ["\\x1b[2J", "http://c.d/e", *kept[:3], "picture.png", kept[4]])
    assert plain.startswith("--- user ---\nmessages.[0].content\n")
    raw = on_terminal([file, "-I", "--no-markdown"], "\x04", NO_COLOR="1")
    assert "**strong**" in raw and "\x1b" not in raw


def test_a_pipe_gets_no_colour_or_markdown_and_the_end_of_input_quits(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": "**a** é"}])
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run([*PARTY, file, "-I"], input=b"\n\n", capture_output=True, check=True, env=environment)
    assert done.stdout.count(b"text\n**a** \\xe9\n") == 3 and b"\x1b" not in done.stdout


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_head_gets_no_traceback(tmp_path, flags):
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": "x" * 1000}] * 1000)
    command = [*PARTY, file, "-n", "1000", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_plain_jsonl_loads_no_heavy_library(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    command = [sys.executable, "-c", START.format("print(*sys.modules)"), tmp_path]
    loaded = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "msgspec" in loaded and not loaded & {"pyarrow", "numpy", "numba", "rich", "tokenizers"}
