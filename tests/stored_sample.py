"""A small sample of all that riffle stores. Run this file after giving any format a new version.

    python tests/stored_sample.py NUMBER

It adds `tests/stored/NUMBER.tar.gz`. The earlier samples stay, and every later riffle must open them.
"""

import contextlib
import itertools
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import riffle
from riffle.toolkit.annotate_files import annotate_files
from riffle.toolkit.first_pass import first_pass

ROOT = Path(__file__).parents[1]
SAMPLES = Path(__file__).with_name("stored")

RUN = {
    **{"dedup": True, "calibrate": True, "repeat": "High=2,Low=0.5", "holdout": 0.2, "on_error": "skip"},
    **{"lines_per_shard": 8, "compression": "zstd", "tokenize": "megatron", "tokenizer": "tokenizer.json"},
}
RECIPE = {
    "source": {"pages": {"path": "in", "on_error": "skip"}},
    "step": [
        {"kind": "lite", "column": "edu"},
        {"kind": "dedup", "near": True},
        {"kind": "keep", "top": 0.5, "by": "edu"},
    ],
    "output": {"lines_per_shard": 4},
}
WORDS = ["one", "considerable", "Größe", "слово", "数学题", "한국어를", "3.14", "so?\n", "ภาษาไทย"]
ROWS = [{"number": number} for number in range(40)]
STEPS = """
def square(row):
    ids = list(range(row["number"], row["number"] + 20))
    tokens = {"ids": ids, "mask": [1] * 20, "labels": [-100] * 5 + ids[5:]}
    return {"square": row["number"] ** 2, "raw": bytes([row["number"]]), "pair": (1, 2.5), **tokens}

def is_even(row):
    return row["number"] % 2 == 0
"""


def dataset():
    steps = {"__name__": "steps"}
    exec(STEPS, steps)
    return riffle.load(ROWS, cache_dir="cache").filter(steps["is_even"]).map(steps["square"])


def _write_input():
    import tokenizers

    texts = [json.loads(line)["text"][:160] for line in (ROOT / "examples/input/web.jsonl").read_text().splitlines()]
    rows = [{"text": text, "id": number if number % 2 else str(number)} for number, text in enumerate(texts * 2)]
    Path("in").mkdir()
    Path("in/a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + "not JSON\n")
    Path("clean").mkdir()
    Path("clean/a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, vocab_size=300, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save("tokenizer.json", pretty=False)


def _leave_a_shuffle_unfinished():
    """A file in the shard's place stops it after its spills are written."""
    riffle.shuffle("clean", "finished")
    Path("unfinished/.riffle").mkdir(parents=True)
    shutil.copy("finished/.riffle/plan.json", "unfinished/.riffle")
    Path("unfinished/part-000000.jsonl").touch()
    with contextlib.suppress(riffle.RiffleError):
        riffle.shuffle("clean", "unfinished")
    Path("unfinished/part-000000.jsonl").unlink()


def predictions():
    """Of the stored scorers, on texts in several scripts."""
    steps = [{"kind": "lite", "column": label, "model": f"{label}.npz"} for label in ("size", "side")]
    texts = [{"text": " ".join(WORDS[start : start + 3]).upper()} for start in range(len(WORDS))]
    Path("texts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in texts))
    riffle.build({"source": {"texts": {"path": "texts.jsonl"}}, "step": steps}, "scored")
    rows = sorted([row["text"], row["side"], row["size"]] for row in riffle.load("scored"))
    shutil.rmtree("scored")
    return rows


def _train_scorers():
    picks = list(itertools.combinations(range(len(WORDS)), 3))
    with open("labelled.jsonl", "w") as file:
        for own in picks:
            labels = {"size": sum(own), "side": "low" if sum(own) < 12 else "high"}
            print(json.dumps({"text": " ".join(WORDS[n] for n in own), **labels}), file=file)
    for label in ("size", "side"):
        riffle.train("labelled.jsonl", f"{label}.npz", label=label)
    Path("predictions.json").write_text(json.dumps(predictions()))


def _write_sample():
    _write_input()
    riffle.run("in", "run", **RUN)
    riffle.build(RECIPE, "build")
    riffle.tokenize("clean", "datatrove", tokenizer="tokenizer.json", format="datatrove")
    annotate_files("clean", "toolkit", profile="lite")
    first_pass("passes", "run/quality", 4)
    _leave_a_shuffle_unfinished()
    _train_scorers()
    sampler = riffle.Sampler(dataset(), seed=3)
    sampler.set_epoch(1)
    facts = {"state": sampler.state_dict(consumed=5), "rest": list(sampler)[5:], "python": sys.version_info[:3]}
    shutil.rmtree("cache")
    Path("facts.json").write_text(json.dumps(facts))


def _anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


if __name__ == "__main__":
    # Some files name their own place, so it is one that tells nothing of this machine.
    folder = Path(tempfile.gettempdir(), "riffle-sample")
    folder.mkdir()
    os.chdir(folder)
    try:
        _write_sample()
        with tarfile.open(SAMPLES / f"{int(sys.argv[1])}.tar.gz", "x:gz") as archive:
            archive.add(".", filter=_anonymous)
    finally:
        shutil.rmtree(folder)
