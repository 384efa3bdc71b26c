"""What makes a new process hit or miss, and what `riffle cache why` says of it."""

import argparse
import collections
import dataclasses
import enum
import functools
import hashlib
import json
import logging
import os
import re
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
from helpers import cli, hub_tokenizer, write_jsonl

import riffle
from riffle.functions.frozen import Frozen

pytestmark = pytest.mark.usefixtures("cache")

SCRIPT = """
import re
import numpy
import riffle
import tools.cleaning
from tools.cleaning import Wrapper

SUFFIX = "!"
STOP_WORDS = {"a", "the", "of", "and"}
UNUSED = 1

def prepare(row, limit=20):
    # A comment.
    from tools import late
    words = [word for word in row["text"].split() if word not in STOP_WORDS and word not in {"x", "y", "z"}]
    return {"text": Wrapper().wrap(tools.cleaning.clean(" ".join(words)))[:limit] + SUFFIX + late.END}

dataset = riffle.load("rows.jsonl").map(prepare).map(lambda row: {"size": int(numpy.size(row["text"]))})
list(dataset)
print(dataset.cache_info()["misses"])
"""
HELPERS = """
def clean(text):
    return _deeper(text)

def _deeper(text):
    return text.lower()

def unrelated():
    return 1

class Wrapper:
    def wrap(self, text):
        return f"<{text}>"
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "tools").mkdir()
    for name, text in {"job.py": SCRIPT, "tools/cleaning.py": HELPERS, "tools/late.py": "END = '.'"}.items():
        (tmp_path / name).write_text(text)
    write_jsonl(tmp_path / "rows.jsonl", [{"text": f"The row {n}"} for n in range(10)])
    assert misses(tmp_path, hash_seed=1) == 10
    return tmp_path


def misses(folder, hash_seed=2):
    env = os.environ | {"PYTHONHASHSEED": str(hash_seed), "PYTHONDONTWRITEBYTECODE": "1"}
    return int(
        subprocess.run([sys.executable, "job.py"], cwd=folder, env=env, stdout=subprocess.PIPE, check=True).stdout
    )


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_edits_that_change_no_result_still_hit(project):
    edit(project / "job.py", "# A comment.", "# Another,\n\n    # longer one.")
    edit(project / "job.py", "UNUSED = 1", "UNUSED = 2\n\n\ndef above(): pass\n")
    edit(project / "tools/cleaning.py", "return 1", "return 2")
    (project / "rows.jsonl").touch()
    assert misses(project) == 0


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("job.py", '" ".join', '"_".join', "map 1: code of prepare changed"),
        ("job.py", 'SUFFIX = "!"', 'SUFFIX = "?"', "map 1: global SUFFIX in prepare changed"),
        ("job.py", '"of", ', "", "map 1: global STOP_WORDS in prepare changed"),
        ("job.py", "limit=20", "limit=30", "map 1: default limit of prepare was 20, now 30"),
        ("tools/cleaning.py", "lower", "upper", "map 1: code of _deeper changed"),
        ("tools/cleaning.py", "<{text}>", "[{text}]", "map 1: code of wrap changed"),
        ("tools/late.py", ".", ";", "map 1: tools.late.END changed"),
    ],
)
def test_a_change_misses_and_why_names_it_alone(project, file, old, new, named):
    edit(project / file, old, new)
    assert misses(project) == 10
    assert cli("cache", "why").stdout.split("in:\n")[1] == f"  - {named}\n"


def test_why_names_the_data_that_changed(project):
    edit(project / "rows.jsonl", "row 3", "row 4")
    assert misses(project) == 10
    assert cli("cache", "why").stdout.endswith(f"because:\n  - {project / 'rows.jsonl'} is new or has changed\n")


def test_the_versions_of_libraries_count(project):
    (parts,) = [
        d["parts"] for f in project.rglob("entry.json") if "map 2: version" in (d := json.loads(f.read_text()))["parts"]
    ]
    assert parts["map 2: library numpy"] == np.__version__


def test_a_tokenizer_counts_by_what_it_is_not_by_its_last_call(tmp_path):
    import transformers

    def load(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
        return transformers.PreTrainedTokenizerFast(tokenizer_file=str(hub_tokenizer(name)), pad_token="<|endoftext|>")

    def misses_with(tokenizer):
        dataset = riffle.load([{"text": "one two"}]).map(lambda row: tokenizer(row["text"]))
        list(dataset)
        return dataset.cache_info().misses

    used, templated, extended, left = load(), load(), load(), load()
    used(["a b c", "a"], truncation=True, max_length=2, padding=True)
    templated.chat_template, left.padding_side = "{{ messages }}", "left"
    extended.add_tokens(["one two"])
    assert (misses_with(load()), misses_with(used)) == (1, 0)
    for tokenizer, named in [
        (templated, "chat template"),
        (extended, "vocabulary"),
        (left, "options"),
        (load("openai-community/gpt2"), "vocabulary"),
    ]:
        assert misses_with(tokenizer) == 1
        assert f"{named} of the tokenizer" in cli("cache", "why").stdout


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass
class Settings:
    size: int

    @functools.cached_property
    def double(self):
        return 2 * self.size


Point = collections.namedtuple("Point", "x y")


def fingerprint(function):
    return Frozen("f", {"function": function}).parts


def holding(value):
    return lambda row: value


def key(value):
    return fingerprint(holding(value))


def cyclic(value):
    loop = [value]
    loop.append(loop)
    return loop


MAKERS = [
    *(int, float, str, lambda n: [n], lambda n: (n,), lambda n: {n}, lambda n: {"k": (n,)}, lambda n: {n: 0}, cyclic),
    *(Colour, Settings, lambda n: Point(n, 0), lambda n: re.compile("a" * n), lambda n: logging.getLogger("a" * n)),
    *(lambda n: np.full(3, n), lambda n: np.array([n], object), lambda n: collections.defaultdict(list, a=[n])),
    *(
        holding,
        lambda n: functools.partial(max, n),
        lambda n: functools.lru_cache(holding(n)),
        lambda n: ("a" * n).join,
    ),
    *(lambda n: Settings(n).__repr__, lambda n: riffle.load([{"n": n}]), lambda n: 10**5000 + n),
]


def test_equal_values_share_a_key_and_no_others_do():
    keys = [json.dumps(key(make(n))) for make in MAKERS for n in (1, 2)]
    assert len(set(keys)) == len(keys)
    assert keys == [json.dumps(key(make(n))) for make in MAKERS for n in (1, 2)]


def test_a_value_assigned_to_a_cached_property_counts():
    assigned = Settings(1)
    assigned.double = 3
    assert key(assigned) != key(Settings(1))


def test_only_the_attributes_that_are_read_count_unless_the_object_is_passed_on():
    def keys(rank, size):
        args = argparse.Namespace(local_rank=rank, size=size)
        functions = (lambda row: [text[: args.size] for text in row], lambda row: (args.size, str(args)))
        return [fingerprint(function) for function in functions]

    assert keys(0, 3)[0] == keys(1, 3)[0] != keys(0, 4)[0]
    assert keys(0, 3)[1] != keys(1, 3)[1]


@pytest.mark.parametrize(
    "source",
    [
        "import pydantic\nclass C(pydantic.BaseModel):\n    n: int = NUMBER\ndef f(row): return C().n",
        "import dataclasses as d\n@d.dataclass(slots=True)\nclass C:\n    n: int = NUMBER\ndef f(row): return C().n",
        "import dataclasses as d\n@d.dataclass\nclass C:\n    n: list = d.field(default_factory=lambda: [NUMBER])\n"
        "def f(row): return C().n",
        "import msgspec\nclass C(msgspec.Struct):\n    n: int = NUMBER\ndef f(row): return C().n",
        "config.N = NUMBER\ndef cut(settings): return settings.N\ndef f(row): return cut(config)",
        "config.step = lambda: NUMBER\nNAMES = ['step']\ndef f(row): return getattr(config, NAMES[0])()",
        "def step(): return NUMBER\nNAME = 'step'\ndef f(row): return globals()[NAME]()",
        "class C:\n    @property\n    def size(self): return self.n\nc = C()\nc.n = NUMBER\ndef f(row): return c.size",
        "import pandas\ntable = pandas.DataFrame({'a': [NUMBER]})\ndef f(row): return table['a']",
        "config.short = 'a' * NUMBER\ndef f(row): return getattr(config, row['task'])",
        "config.short = {'size': [NUMBER]}\ndef f(row): return vars(config)[row['task']]",
        "config.short = NUMBER\ndef f(row): return config.__dict__[row['task']]",
        "SHORT = NUMBER\ndef f(row): return globals()[row['task']]",
        "class C:\n    def __new__(cls): return NUMBER\ndef f(row): return C()",
        "class C:\n    @staticmethod\n    def __call__(row): return NUMBER\nf = C()",
        "import functools\nclass C:\n    @functools.cache\n    def __call__(self, row): return NUMBER\nf = C()",
        "class C:\n    def __class_getitem__(cls, row): return NUMBER\ndef f(row): return C[row]",
        *(
            f"from typing import *\nfrom pydantic import *\nclass Inner(BaseModel):\n    n: int = NUMBER\n"
            f"class C(BaseModel):\n    {field}\ndef f(row): return C(**row)"
            for field in (
                "n: Literal[NUMBER] | None",
                "n: str = Field(pattern='NUMBER')",
                "n: str = Field(description='NUMBER')",
                "n: list[Inner] | None = None",
                "n: Annotated[int, AfterValidator(lambda n: n + NUMBER)]",
            )
        ),
        "import json\nconfig.size = NUMBER\ndef f(row): return json.dumps(config)",
        "size = NUMBER\ndef f(row): return eval(row['formula'])",
        "__file__ = 'NUMBER'\ndef f(row): return __file__",
        "class C:\n    def __getstate__(self): return {}\n    def __call__(self, row): return self\n"
        "f = C()\nf.n = NUMBER",
        "class A: pass\nclass B(A):\n    n = NUMBER\ndef f(row): return [kind.n for kind in A.__subclasses__()]",
        "import numba\n@numba.njit\ndef g(): return NUMBER\ndef f(row): return g()",
    ],
)
def test_values_reached_indirectly_count(source, monkeypatch):
    def parts(number):
        module = types.ModuleType("users_module")
        module.config = types.ModuleType("users_config")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(compile(source.replace("NUMBER", str(number)), "users_module.py", "exec"), vars(module))
        return fingerprint(module.f)

    assert parts(1) == parts(1) != parts(2)


def test_no_string_of_the_users_is_written_to_the_cache(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("LOGIN", "hidden-1")
    (path := tmp_path / "words").write_text("hidden-2")
    address, table = "hidden-3", {"hidden-4": threading.Lock(), "b": b"hidden-5"}

    def enrich(row, login, cookie="hidden-6"):
        return {"n": len([os.environ["LOGIN"], path.read_text(), address, table, login, cookie, "hidden-7"])}

    options = {"fn_kwargs": {"login": "hidden-8"}, "version": "hidden-9", "remove_columns": "hidden-10"}
    assert riffle.load([{"hidden-10": 0}]).map(enrich, **options)[0] == {"n": 7}
    stored = b"".join(file.read_bytes() for file in cache.rglob("*") if file.is_file())
    assert b"enrich" in stored and b"hidden" not in stored


def test_a_computed_name_does_not_bring_in_a_module_that_is_only_read_by_name():
    def parts(rank):
        module = types.ModuleType("users_module")
        module.config = types.ModuleType("users_config")
        module.rank = module.config.RANK = rank
        module.config.SIZE = 3
        exec("def f(row): return getattr(row, row), config.SIZE", vars(module))
        return fingerprint(module.f)

    assert parts(0) == parts(1)


def test_what_the_user_keeps_on_a_tokenizer_counts_if_it_is_read():
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(hub_tokenizer("openai-community/gpt2")))

    def parts(prefix, unread):
        tokenizer.my_prefix, tokenizer.my_notes = prefix, unread
        return fingerprint(lambda row: tokenizer(tokenizer.my_prefix + row))

    assert parts("a", 1) == parts("a", 2) != parts("b", 2)


def install(packages, name, body, requires=""):
    """As `pip install ./folder` leaves it."""
    (metadata := packages / f"my_{name}-0.1.dist-info").mkdir(parents=True, exist_ok=True)
    (packages / f"{name}.py").write_text(body)
    (metadata / "METADATA").write_text(f"Name: my-{name}\nVersion: 0.1\n" + requires)
    (metadata / "RECORD").write_text(f"{name}.py,sha256={hashlib.sha256(body.encode()).hexdigest()},{len(body)}\n")
    (metadata / "direct_url.json").write_text('{"url": "file:///somewhere", "dir_info": {}}')


def test_a_package_from_a_folder_counts_by_its_files_and_so_does_one_that_it_needs(tmp_path):
    packages = tmp_path / "site-packages"
    (tmp_path / "job.py").write_text(
        "import sys; sys.path.append('site-packages'); import riffle, outer\n"
        "rows = riffle.load([{'n': n} for n in range(10)]).map(lambda row: {'n': outer.cut(row['n'])})\n"
        "print(100 * max(rows['n']) + rows.cache_info().misses)"
    )
    install(packages, "outer", "from inner import MOST\ndef cut(n): return min(n, MOST)", "Requires-Dist: my-inner>=0")
    for most, expected in [(5, 510), (5, 500), (7, 710)]:
        install(packages, "inner", f"MOST = {most}")
        assert misses(tmp_path) == expected
