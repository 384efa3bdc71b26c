"""A function gives what an eager pass would have given when it was handed over."""

import gc
import pickle
import random
import re
import subprocess
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
from helpers import hub_tokenizer

import riffle
from riffle.functions import changes, copying

pytestmark = pytest.mark.usefixtures("cache")

ROWS = [{"n": n, "text": f"row {n % 7}"} for n in range(20)]


@pytest.fixture
def script(monkeypatch):
    """Runs source as a module of the user's, which has another, `helpers`."""

    def run(source):
        module, helpers = types.ModuleType("users_script"), types.ModuleType("users_helpers")
        for one in (module, helpers):
            monkeypatch.setitem(sys.modules, one.__name__, one)
        exec(compile("N = 1\ndef get(): return N", "users_helpers.py", "exec"), vars(helpers))
        module.helpers = helpers
        imports = (
            "import abc, collections, contextlib, dataclasses, enum, functools, re, string, types, typing, numpy\n"
        )
        exec(compile(imports + source, "users_script.py", "exec"), vars(module))
        return module

    yield run
    if torch := sys.modules.get("torch"):
        torch.set_default_dtype(torch.float32)


# Each `f` gives 1, and would give 2 after the change.
CHANGES = [
    ("N = 1\ndef f(): return N", "N = 2"),
    ("N = None\ndef f(): return N or 1", "N = 2"),
    ("N = 1\ndef g(): return N\ndef f(): return g()", "N = 2"),
    ("def g(): return 1\ndef f(): return g()", "def g(): return 2"),
    ("def f(): return helpers.get()", "helpers.N = 2"),
    ("def f():\n    from users_helpers import N\n    return N", "helpers.N = 2"),
    ("def f():\n    import users_helpers as h\n    return h.get()", "helpers.N = 2"),
    ("NAME = 'N'\ndef f(): return getattr(helpers, NAME)", "helpers.N = 2"),
    ("size = 1\ndef f(): return globals()['size']", "size = 2"),
    ("D = {'a': [{'b': 1}]}\ndef f(): return D['a'][0]['b']", "D['a'][0]['b'] = 2"),
    ("S = {1}\nhas = S.__contains__\ndef f(): return 1 + has(2)", "S.add(2)"),
    ("D = {1: 1}\nV = D.values()\ndef f(): return max(V)", "D[1] = 2"),
    ("L = [1]\ndef f(given=L): return given[-1]", "L.append(2)"),
    ("L = [1]\nf = functools.partial(max, L)", "L.append(2)"),
    ("D = collections.defaultdict(lambda: N)\nN = 1\ndef f(): return D['x']", "N = 2"),
    ("A = numpy.ones(3, int)\ndef f(): return int(A[0])", "A[0] = 2"),
    ("import pandas\nT = pandas.DataFrame({'a': [1]})\ndef f(): return int(T['a'][0])", "T.loc[0, 'a'] = 2"),
    ("A = types.SimpleNamespace(b=types.SimpleNamespace(n=1))\ndef f(): return A.b.n", "A.b.n = 2"),
    ("class C:\n    n = 1\n    def get(self): return self.n\nf = C().get", "C.n = 2"),
    ("N = 1\nclass C:\n    def __call__(self): return N\nf = C()", "N = 2"),
    ("class C:\n    __slots__ = ('n',)\nc = C()\nc.n = 1\ndef f(): return c.n", "c.n = 2"),
    ("class C(dict):\n    def get(self): return self['n']\nc = C(n=1)\ndef f(): return c.get()", "c['n'] = 2"),
    (
        "N = 1\nclass A(abc.ABC):\n    @abc.abstractmethod\n    def get(self): return N\n"
        "class B(A):\n    def get(self): return super().get()\ndef f(): return isinstance(B(), A) and B().get()",
        "N = 2",
    ),
    (
        "@dataclasses.dataclass(frozen=True)\nclass K:\n    n: int\nD = {K(0): 1}\n"
        "def f(): return D[dataclasses.replace(K(5), n=0)] + len(dataclasses.asdict(K(0))) - 1",
        "D[K(0)] = 2",
    ),
    ("class P(typing.NamedTuple):\n    l: list\np = P([1])\ndef f(): return p._replace().l[-1]", "p.l.append(2)"),
    (
        "N = 1\nclass C:\n    @functools.cached_property\n    def n(self): return N\n"
        "    @classmethod\n    def make(cls): return cls()\ndef f(): return C.make().n",
        "N = 2",
    ),
    ("N = 1\n@functools.cache\ndef g(n): return g(n - 1) if n else N\ndef f(): return g(2)", "N = 2"),
    ("N = 1\n@contextlib.contextmanager\ndef g(): yield N\ndef f():\n    with g() as n: return n", "N = 2"),
    (
        "N = 1\n@functools.singledispatch\ndef g(x): return 0\n@g.register\ndef _(x: str): return N\ng('')\n"
        "def f(): return g('')",
        "N = 2",
    ),
    ("class E(enum.Enum):\n    A = 1\nD = {E.A: 1}\ndef f(): return D[E(1)]", "D[E.A] = 2"),
    (
        "import pydantic\nclass M(pydantic.BaseModel):\n    n: int\nm = M(n=1)\ndef f(): return m.model_dump()['n']",
        "m.n = 2",
    ),
    (
        "import torch\nm = torch.nn.Linear(1, 1, bias=False)\nm.weight.data.fill_(1)\n"
        "@torch.no_grad()\ndef f(): return int(m(torch.ones(1)))",
        "m.weight.data.fill_(2)",
    ),
    ("string.mine = lambda: 1\ndef f(): return string.mine()", "string.mine = lambda: 2"),
    ("def g(a: 1): pass\ndef f(): return g.__annotations__['a']", "def g(a: 2): pass"),
    ("import torch\ndef f(): return torch.ones(1).element_size() // 4", "torch.set_default_dtype(torch.float64)"),
    ("import threading\nL = threading.local()\nL.n = 1\ndef f(): return L.n", "L.n = 2"),
    ("import jinja2\nT = jinja2.Template('1')\ndef f(): return int(T.render())", "T = jinja2.Template('2')"),
    (
        "class W:\n    def __getattr__(self, name): return getattr(self.inner, name)\n"
        "w = W()\nw.inner = types.SimpleNamespace(n=1)\ndef f(): return w.n",
        "w.inner.n = 2",
    ),
    (
        "class P(typing.Protocol):\n    def get(self): ...\nclass C(P):\n    def get(self): return self.n\n"
        "c, a = C(), types.SimpleNamespace(n=0)\nc.n = 1\ndef f(): return c.get() + a.n",
        "c.n = 2",
    ),
    ("string.MINE = 1\ndef f(): return string.MINE", "string.MINE = 2"),
]


@pytest.mark.parametrize(("source", "change"), CHANGES)
def test_a_later_change_reaches_neither_the_rows_nor_a_pickled_copy(script, source, change):
    module = script(source + "\ndef step(row): return {'x': f()}")
    dataset = riffle.load(ROWS).map(module.step)
    exec(change, vars(module))
    assert module.f() == 2
    copy = pickle.loads(pickle.dumps(dataset))
    assert dataset[:5]["x"] + copy[5:10]["x"] + pickle.loads(pickle.dumps(copy))[10:15]["x"] == [1] * 15
    assert riffle.load(ROWS).map(module.step)["x"] == [2] * 20


def test_an_uncached_function_is_frozen_too_and_may_return_the_users_objects(script):
    module = script("class Pair:\n    pass\nsizes = [1]\ndef step(row): return {'x': sizes[-1], 'pair': Pair()}")
    dataset = riffle.load(ROWS).map(module.step, cache=False)
    module.sizes.append(2)
    assert dataset[0]["x"] == 1 and type(dataset[0]["pair"]) is module.Pair


def test_the_users_exceptions_can_be_caught(script):
    module = script("class Mine(Exception): pass\ndef step(row): raise Mine('no')")
    with pytest.raises(module.Mine):
        riffle.load(ROWS).map(module.step)[0]


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-bert/bert-base-uncased"])
def test_a_tokenizer_is_frozen(name):
    import tokenizers
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(hub_tokenizer(name)), pad_token="<pad>")
    bare = tokenizers.Tokenizer.from_file(str(hub_tokenizer(name)))
    bare.enable_truncation(3)

    def step(row):
        return {
            **tokenizer(row["text"] + " <pad>", padding="max_length", max_length=9),
            "bare": bare.encode(row["text"]).ids,
        }

    expected, dataset = [row | step(row) for row in ROWS], riffle.load(ROWS).map(step)
    dataset[:8]
    tokenizer.padding_side, tokenizer.pad_token = "left", "a"
    tokenizer.add_tokens(["row 1"])
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Replace("row", "cow")
    bare.enable_truncation(1)
    assert list(dataset) == expected != [row | step(row) for row in ROWS]


@pytest.mark.parametrize("kind", ["numpy", "torch"])
@pytest.mark.parametrize("has_time", [True, False])
def test_weights_are_shared_and_a_change_to_them_stores_nothing(monkeypatch, kind, has_time):
    import torch

    monkeypatch.setattr(copying, "_MOST_ARRAY_BYTES", 1000)
    monkeypatch.setattr(changes, "_SECONDS_ALLOWED", 10 * has_time)

    def build():
        weights = np.ones(100_000) if kind == "numpy" else torch.ones(100_000)
        return weights, riffle.load(ROWS).map(lambda row: {"x": float(weights[77])})

    weights, dataset = build()
    dataset[:5]
    weights[77] = 2
    with pytest.raises(riffle.RiffleError, match="variable weights in <lambda> has changed"):
        dataset.warm(workers=1)
    with pytest.raises(riffle.RiffleError, match="has changed"):
        dataset[19]
    assert build()[1].warm(workers=1)["x"] == [1] * 20


def test_a_class_that_cannot_be_copied_is_checked(script):
    module = script(
        "N = 1\nclass E(enum.Enum):\n    A = 1\n    def get(self): return N\nf = lambda row: {'x': E.A.get()}"
    )
    dataset = riffle.load(ROWS).map(module.f)
    assert dataset[0]["x"] == 1
    module.N = 2
    with pytest.raises(riffle.RiffleError, match="global N in get has changed"):
        dataset[1]


def test_what_the_function_does_not_name_is_not_kept_alive(script):
    module = script("class Model: pass\nmodel = Model()\nf = lambda row: {'x': 1}")
    alive, dataset = weakref.ref(module.model), riffle.load(ROWS).map(module.f)
    del module.model
    gc.collect()
    assert alive() is None and dataset[0]["x"] == 1


def cut(row, owner):
    return {"text": row["text"][: owner.size]}


class Holder:
    def __init__(self):
        self.size = 3
        self.rows = riffle.load(ROWS)
        self.rows = self.rows.map(lambda row: cut(row, self)).map(self.mark)

    def mark(self, row):
        return {"size": self.size}


def test_an_object_that_holds_its_own_dataset_is_cached_and_pickles():
    expected = [row | {"text": "row", "size": 3} for row in ROWS]
    assert list(pickle.loads(pickle.dumps(Holder())).rows) == expected
    assert list(again := Holder().rows) == expected and again.cache_info().misses == 0


@pytest.mark.parametrize("operation", ["map", "filter"])
@pytest.mark.parametrize(
    ("setup", "draw", "named"),
    [
        ("import random", "random.random()", "`random`"),
        ("from random import random", "random()", "`random`"),
        ("", "numpy.random.rand()", "`numpy.random`"),
        ("import torch", "float(torch.rand(1))", "torch"),
        ("import random\nrng = random.Random(0)", "rng.random()", "its own Random"),
        ("rng = numpy.random.default_rng(0)", "rng.random()", "its own Generator"),
        ("", "numpy.random.default_rng().random()", "without a seed"),
        ("numbers = iter(range(10**6))", "next(numbers)", "its own range_iterator"),
    ],
)
def test_a_function_that_draws_for_a_few_rows_is_refused(script, setup, draw, named, operation):
    module = script(f"{setup}\nf = lambda row: {{'x': row['n'] == 17 and {draw} < 0}}")
    with pytest.raises(riffle.RefusedError, match=f"{named}.*cache=False"):
        list(getattr(riffle.load(ROWS), operation)(module.f))
    assert len(list(getattr(riffle.load(ROWS), operation)(module.f, cache=False))) == 20


def test_a_random_function_and_all_after_it_run_at_each_read():
    dataset = riffle.load(ROWS).map(lambda row: {"x": random.random()}, cache=False).map(lambda row: {"y": row["x"]})
    first, second = dataset[0], dataset[0]
    assert first["x"] == first["y"] != second["y"] == second["x"]


def test_a_generator_for_each_row_is_cached_while_another_thread_draws():
    def step(row):
        time.sleep(0.002)
        return {"x": random.Random(row["n"]).random()}

    def draw():
        while not done.wait(0.0005):
            random.random()

    done, dataset = threading.Event(), riffle.load(ROWS).map(step)
    (thread := threading.Thread(target=draw)).start()
    try:
        assert dataset[:]["x"] == [random.Random(n).random() for n in range(20)]
    finally:
        done.set()
        thread.join()
    assert dataset.cache_info().rows_cached == 20


@pytest.mark.parametrize("batch", [1, 20])
@pytest.mark.parametrize(
    "source",
    [
        "n = 0\ndef g(row):\n    global n\n    n += row['n'] > 9\n    return n",
        "seen = set()\ndef g(row): return row['text'] in seen or seen.add(row['text'])",
        "seen = set(range(999))\ndef g(row): return row['text'] in seen or seen.add(row['text'])",
        "n = [0]\ndef g(row):\n    n[0] += 1\n    return n[0] % 1000 == 0",
        "total = 0\ndef g(row):\n    global total\n    total += len(row['text'])\n    return total < 10**9",
        "rows = []\ndef g(row): return rows.append(row['n']) or len(rows) > 5000",
        "ids = {}\ndef g(row): return ids.setdefault(row['text'], len(ids))",
        "class C:\n    most = 0\n    def __call__(self, row):\n        self.most = max(self.most, -row['n'] % 20)\n"
        "        return self.most\ng = C()",
    ],
)
def test_a_function_whose_results_depend_on_earlier_rows_is_refused(script, source, batch):
    dataset = riffle.load(ROWS).map(script(source + "\nf = lambda row: {'x': g(row)}").f)
    with pytest.raises(riffle.RefusedError, match="depends on the rows that it saw before"):
        [dataset[start : start + batch] for start in range(0, 20, batch)]


def test_counting_and_progress_bars_cost_no_hit(script):
    source = "import tqdm\nbar, stats = tqdm.tqdm(), {'rows': 0}\ndef f(row):\n    stats['rows'] += 1\n    bar.update()"
    for misses in (20, 0):
        dataset = riffle.load(ROWS).map(script(source + "\n    return {'x': 1}").f)
        assert (dataset["x"], dataset.cache_info().misses) == ([1] * 20, misses)


def test_an_uncached_filter_sees_the_rows_in_order():
    seen = set()
    distinct = riffle.load(ROWS).filter(lambda row: not (row["text"] in seen or seen.add(row["text"])), cache=False)
    assert distinct["n"] == list(range(7))


def test_a_model_is_loaded_once_though_that_draws_and_changes_state(script, tmp_path):
    module = script(
        f"import random\nmodel = None\ndef f(row):\n    global model\n    if model is None:\n"
        f"        open({str(tmp_path / 'loads')!r}, 'a').write('.')\n        random.random()\n"
        "        model = types.SimpleNamespace(n=1)\n    return {'x': model.n}"
    )
    assert riffle.load(ROWS).map(module.f)["x"] == [1] * 20
    assert (tmp_path / "loads").read_text() == "."


SPAWNING = """
import multiprocessing, os, pathlib
import riffle, steps

def read(dataset):
    return {row["text"] for row in dataset}, dataset.cache_info().rows_cached

if __name__ == "__main__":
    BEFORE
    dataset = riffle.load([{"text": "abcdef", "n": n} for n in range(8)]).map(FUNCTION)
    AFTER
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            print(*pool.apply(read, [dataset]))
        except riffle.RiffleError as error:
            print(error, dataset.cache_info().rows_cached)
"""
STEPS = """
import enum, os, socket

SIZE, seen, model = 3, {}, None
handle = socket.socketpair()

def cut(text):
    global model
    model = model or "loaded"
    seen[text] = 1
    return text[: int(os.environ.get("SIZE", SIZE))]

def prepare(row):
    return {"text": cut(row["text"])}

def connected(row):
    return prepare(row) if handle else None

class Cutter:
    size = 3

    def __call__(self, row):
        return {"text": row["text"][: self.size]}

class Mode(enum.Enum):
    SHORT = 1

    def cut(self, row):
        return {"text": row["text"][:SIZE]}
"""
EDIT = "path = pathlib.Path('steps.py'); path.write_text(path.read_text().replace('text[:', 'text[1:'))"


@pytest.mark.parametrize(
    ("function", "before", "after", "printed"),
    [
        ("steps.prepare", "steps.SIZE = 5", "steps.SIZE = 1", r"\{'abcde'\} 8"),
        ("steps.Cutter()", "steps.Cutter.size = 5", "", r"\{'abcde'\} 8"),
        ("steps.prepare", "os.environ['SIZE'] = '2'", "os.environ['SIZE'] = '4'", r"\{'ab'\} 8"),
        ("steps.prepare", "steps.cut('a memo')", f"dataset[0]; {EDIT}", r"\{'abc'\} 8"),
        ("steps.connected, version=1", "steps.SIZE = 5", "", r"\{'abcde'\} 8"),
        ("steps.Mode.SHORT.cut", "", "", r"\{'abc'\} 8"),
        ("steps.Mode.SHORT.cut", "steps.SIZE = 5", "", r"global SIZE in cut differs .* 0"),
    ],
)
def test_a_spawned_worker_runs_what_was_handed_over_or_stops(tmp_path, function, before, after, printed):
    job = SPAWNING.replace("FUNCTION", function).replace("BEFORE", before).replace("AFTER", after)
    (tmp_path / "job.py").write_text(job)
    (tmp_path / "steps.py").write_text(STEPS)
    done = subprocess.run([sys.executable, "-B", "job.py"], cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True)
    assert re.fullmatch(printed, done.stdout.strip())


def test_a_pickle_holds_no_variable_that_the_function_does_not_name(monkeypatch):
    monkeypatch.setenv("SOME_PASSWORD", "made-up-value")
    assert b"made-up-value" not in pickle.dumps(riffle.load(ROWS).map(lambda row: {}))
