"""What a function reads besides its rows is stored with its results, and checked before they are served."""

import glob
import importlib
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import cli
from hypothesis import given, settings
from hypothesis import strategies as st

import riffle
from riffle.dataset.cache import log, upkeep

pytestmark = pytest.mark.usefixtures("cache")

ROWS = [{"n": n} for n in range(12)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.syspath_prepend(tmp_path / "project")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "argv", ["job.py", ""])
    monkeypatch.setenv("WORD", "")
    yield
    for name in ("plugin", "plugin_words"):
        sys.modules.pop(name, None)


def write(value):
    Path("word").write_text(value)


def write_table(value):
    Path("word.db").unlink(missing_ok=True)
    with sqlite3.connect("word.db") as connection:
        connection.execute("create table words as select ? as word", [value])
    connection.close()


def write_modules(value):
    Path("plugin.py").write_text("from plugin_words import WORD")
    Path("plugin_words.py").write_text(f"WORD = {value!r}")
    for name in ("plugin", "plugin_words"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()
    importlib.import_module("plugin")


def point_to(value):
    Path("now").unlink(missing_ok=True)
    Path("now").symlink_to(value)


def move_into(value):
    (Path.cwd().parent / value).mkdir(exist_ok=True)
    os.chdir(f"../{value}")


def in_a_thread():
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(Path("word").read_text).result()


def remembered(memo={}):  # noqa: B006
    if not memo:
        memo["word"] = Path("word").read_text()
    return memo["word"]


READS = {
    "file word": (write, lambda: Path("word").read_text()),
    "file word ": (write, remembered),
    "file word  ": (write, in_a_thread),
    "file word.db": (write_table, lambda: sqlite3.connect("word.db").execute("select * from words").fetchone()[0]),
    "status of b": (lambda value: Path(value).touch(), lambda: "b" if Path("b").exists() else "a"),
    "status of b ": (lambda value: Path(value).touch(), lambda: "b" if os.access("b", os.R_OK) else "a"),
    "named file word.parquet": (
        lambda value: pq.write_table(pa.table({"word": [value]}), "word.parquet"),
        lambda: pq.read_table("word.parquet")["word"][0].as_py(),
    ),
    "link now": (point_to, lambda: os.readlink("now")),
    "folder words": (
        lambda value: Path("words").mkdir(exist_ok=True) or Path("words", value).touch(),
        lambda: os.makedirs("words", exist_ok=True) or max(os.listdir("words")),
    ),
    "environment variable WORD ": (
        lambda value: os.environ.update(WORD=value),
        lambda: os.environ.setdefault("WORD", ""),
    ),
    "folder .": (lambda value: Path(value).touch(), lambda: max(glob.glob("?"))),
    "environment variable WORD": (lambda value: os.environ.update(WORD=value), lambda: os.getenv("WORD")),
    "command-line argument 1": (lambda value: sys.argv.__setitem__(1, value), lambda: sys.argv[1]),
    "working folder": (move_into, lambda: Path.cwd().name),
    "module plugin_words": (write_modules, lambda: importlib.import_module("plug" + "in".lower()).WORD),
}


@pytest.mark.parametrize("compacted", [False, True])
@pytest.mark.parametrize("name", READS)
def test_a_change_that_spares_the_first_rows_is_seen_by_all_later_steps(name, compacted, monkeypatch):
    change, read = READS[name]

    def launch():
        words = riffle.load(ROWS).map(lambda row: {"word": read() if row["n"] > 5 else ""})
        later = words.map(lambda row: {"upper": row["word"].upper()}, remove_columns=["n", "word"])
        assert len(words.filter(lambda row: row["word"] == "b")) == later["upper"].count("B")
        return later[-1]["upper"], later.cache_info().misses

    change("a")
    assert [launch(), launch()] == [("A", 12), ("A", 0)]
    if compacted:
        with monkeypatch.context() as patch:
            patch.setattr(log, "has_died", lambda *_: True)
            upkeep.compact()
        assert launch() == ("A", 0)
    change("b")
    assert launch()[0] == "B"
    assert f"  - {name.strip()} changed\n" in cli("cache", "why").stdout
    assert launch() == ("B", 0)


def test_depends_names_what_compiled_code_opens():
    def launch(value):
        Path("model").mkdir(exist_ok=True)
        Path("model/word").write_text(value)
        return riffle.load(ROWS).map(
            lambda row: {"x": row["n"] > 5 and pa.OSFile("model/word").read()}, depends="model"
        )

    assert [launch(value)["x"][-1] for value in "ab"] == [b"a", b"b"]
    with pytest.raises(riffle.RefusedError, match="depends names nowhere"):
        riffle.load(ROWS).map(dict, depends=["nowhere"])


def test_two_datasets_of_one_process_keep_their_own_variables():
    datasets = []
    for value in "ab":
        os.environ["WORD"] = value
        datasets.append(riffle.load(ROWS).map(lambda row: {"x": os.environ["WORD"]}))
    os.environ["WORD"] = "c"
    assert [dataset[index]["x"] for index in (*range(12), *range(12)) for dataset in datasets] == ["a", "b"] * 24


@pytest.mark.parametrize("rows_before", [0, 4])
def test_a_file_edited_after_map_stops_it_even_if_the_function_catches_errors(rows_before):
    def read(row):
        try:
            return {"x": Path("word").read_text()}
        except Exception:
            return {"x": ""}

    write("a")
    dataset = riffle.load(ROWS).map(read)
    dataset[:rows_before]
    write("b")
    with pytest.raises(riffle.RiffleError, match="The file word has changed since read was handed"):
        dataset[8]
    write("a")
    assert riffle.load(ROWS).map(read)["x"] == ["a"] * 12


def test_what_a_function_writes_or_python_reads_for_itself_costs_no_hit():
    def step(row):
        if not os.path.exists("log"):
            Path("log").touch()
        with open("log", "a") as file, tempfile.NamedTemporaryFile() as scratch:
            file.write(Path(scratch.name).read_text() + ".")
        warnings.formatwarning("shows a line of a source", UserWarning, "source.py", 1)
        return {"x": 1}

    for launch in range(3):
        Path("source.py").write_text(f"# {launch}")
        dataset = riffle.load(ROWS).map(step)
        assert (dataset["x"], dataset.cache_info().misses) == ([1] * 12, 0 if launch else 12)


JOB = """
import json, os, pathlib, sys, traceback
import datasets, riffle

def session(actions):
    import steps

    settings, waiting = {"most": 5}, []
    for action, value in actions:
        if action == "map":
            lines = [line for path in sorted(pathlib.Path("data").iterdir()) for line in path.open()]
            built = [
                rows.map(steps.prepare, fn_kwargs={"settings": settings})
                .filter(steps.keep)
                .map(steps.finish, remove_columns="n")
                for rows in (riffle.load("data"), datasets.Dataset.from_list(list(map(json.loads, lines))))
            ]
            waiting.append([built[0], list(built[1]), False])
        elif action == "read":
            for lazy, expected, may_stop in waiting:
                try:
                    assert len(lazy) == len(expected)
                    assert [lazy[i] for i in range(value % 2, len(lazy), 2)] == expected[value % 2 :: 2]
                except riffle.RiffleError as error:
                    assert may_stop and "has changed since" in str(error), error
        elif action == "object":
            settings["most"] = value + 5
        elif action == "global":
            steps.helper.STEP = value
        elif action == "variable":
            os.environ["OFFSET"] = str(value)
        elif action in ("file", "data"):
            path = "blocked.txt" if action == "file" else f"data/{value % 2}.jsonl"
            rows = (json.dumps({"n": n + 10 * value}) + "\\n" for n in range(10))
            pathlib.Path(path).write_text(str(6 + value) if action == "file" else "".join(rows))
            for one in waiting:
                one[2] = True

datasets.disable_progress_bars()
datasets.disable_caching()
for line in sys.stdin:
    folder, actions = json.loads(line)
    if not (pid := os.fork()):
        try:
            os.chdir(folder)
            os.environ["RIFFLE_CACHE"] = "cache"
            sys.path.insert(0, folder)
            session(actions)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    print(os.waitpid(pid, 0)[1], flush=True)
"""
STEPS = """
import os, helper

def prepare(row, settings):
    n = row["n"] % 10
    # The first rows never change, so that no check of a few hits could stand in for the key.
    return {"x": n if n < 4 else helper.shift(min(n, settings["most"])) + int(os.getenv("OFFSET", 0)) + CODE}

def keep(row):
    return row["n"] % 10 < 4 or str(row["x"] % 10) != open("blocked.txt").read()

def finish(row):
    return {"y": row["x"] + row["n"]}
"""


@pytest.fixture(scope="module")
def launcher():
    """Forks a process for each launch, which has the libraries but none of the user's modules."""
    command = [sys.executable, "-B", "-c", "import riffle; riffle.load" + JOB]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process
        process.stdin.close()


VALUES = st.integers(0, 2)
ACTIONS = st.tuples(st.sampled_from(["map", "read", "object", "global", "variable", "file", "data"]), VALUES)
LAUNCHES = st.tuples(st.sampled_from([0, 0, 1]), st.sampled_from([0, 0, 1]), *[st.lists(ACTIONS, max_size=3)] * 2)


@pytest.mark.xdist_group("edits")
@settings(max_examples=30)
@given(st.lists(LAUNCHES, min_size=2, max_size=4))
def test_any_edits_and_launches_give_the_rows_of_an_eager_pass_at_the_time_of_map(launcher, tmp_path_factory, launches):
    folder = tmp_path_factory.mktemp("edits")
    (folder / "data").mkdir()
    for number, (code, helper, before, after) in enumerate(launches):
        (folder / "steps.py").write_text(STEPS.replace("CODE", str(code)))
        (folder / "helper.py").write_text(f"STEP = 0\ndef shift(n): return n + STEP + {helper}")
        first = [] if number else [("file", 0), ("data", 0)]
        actions = [*first, *before, ("map", 0), *after, ("read", 0), ("read", 1)]
        print(json.dumps([str(folder), actions]), file=launcher.stdin, flush=True)
        assert launcher.stdout.readline() == "0\n"
