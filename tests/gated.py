"""A small job whose annotator can be held, so that a test can strike while units are under way."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from helpers import RIFFLE, make_rows, snapshot, wait_until, write_jsonl, write_profile

import riffle

GATE = """
import os, pathlib, time
HERE = pathlib.Path(__file__).parent
def length(texts):
    (HERE / "calls" / f"{os.getpid()}-{os.environ.get('RANK', 'x')}").touch()
    while (HERE / "hold").exists():
        time.sleep(0.02)
    return [len(text) for text in texts]
"""


@dataclass
class GatedJob:
    folder: Path
    expected: dict
    units: int

    @classmethod
    def build(cls, folder):
        rng = random.Random(5)
        for index in range(8):
            write_jsonl(folder / f"in/{index}.jsonl{'.gz' * (index % 2)}", make_rows(40, rng))
        (folder / "calls").mkdir()
        (folder / "gate.py").write_text(GATE)
        tables = (
            {"kind": "lite", "column": "lite_edu_score"},
            {"kind": "python", "column": "n", "function": "gate:length"},
        )
        write_profile(folder / "gated.toml", *tables)
        summary = riffle.run(folder / "in", folder / "out", profile=folder / "gated.toml", lines_per_shard=50)
        return cls(folder, snapshot(folder / "out"), summary.units_run)

    def command(self, out, *more):
        options = "--profile", self.folder / "gated.toml", "--lines-per-shard", 50, "--workers", 1, "--json"
        return [*RIFFLE, "run", *map(str, (self.folder / "in", out, *options, *more))]

    def reset(self):
        self.release()
        for call in self.calls():
            call.unlink()

    def hold(self):
        (self.folder / "hold").touch()

    def release(self):
        (self.folder / "hold").unlink(missing_ok=True)

    def calls(self):
        """One for each worker process that has reached the annotator."""
        return list((self.folder / "calls").iterdir())

    def wait_for_workers(self, count):
        wait_until(lambda: len(self.calls()) >= count)

    def check(self, out):
        assert snapshot(out) == self.expected
        assert not list(out.rglob("spills")) and riffle.status(out).complete


def summaries(processes):
    ended = [(process, *process.communicate(timeout=120)) for process in processes]
    assert all(process.returncode == 0 for process, _, _ in ended), [errors for _, _, errors in ended]
    return [json.loads(output) for _, output, _ in ended]
