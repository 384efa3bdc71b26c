"""A crash, and then a write error, at every step by which a job changes the disk."""

import errno
import itertools
import os
import shutil

import pytest
from helpers import snapshot, write_jsonl

import riffle
from riffle.storage.atomic import PendingFile

STEPS = [(os, name) for name in ("mkdir", "fsync", "link", "replace", "rename", "unlink", "rmdir")]
STEPS += [(PendingFile, "__init__"), (PendingFile, "seal")]


def strike_at(patch, step, strike):
    """Gives a counter of the steps that were taken."""
    steps = itertools.count()

    def trapped(real):
        return lambda *given, **options: strike() if next(steps) == step else real(*given, **options)

    for owner, name in STEPS:
        patch.setattr(owner, name, trapped(getattr(owner, name)))
    return steps


def crash(job, step, monkeypatch):
    """Returns whether the job got as far as that step."""
    if not (pid := os.fork()):
        try:
            strike_at(monkeypatch, step, lambda: os._exit(9))
            job()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, 9)
    return status == 9


def fail(job, step, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        steps = strike_at(patch, step, full)
        try:
            job()
        except riffle.RiffleError as error:
            assert "disk is full" in str(error)
    return next(steps) > step


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("strike", [crash, fail])
@pytest.mark.parametrize("update", [False, True], ids=["fresh", "update"])
@pytest.mark.usefixtures("in_this_process")
def test_after_a_fault_at_any_step_nothing_looks_finished_and_the_rerun_gives_the_same_bytes(
    tmp_path, out, monkeypatch, strike, update
):
    source = write_jsonl(tmp_path / "a.jsonl", [{"n": number} for number in range(5)])
    riffle.shuffle(source, tmp_path / "old", lines_per_shard=2, seed=1)
    riffle.shuffle(source, tmp_path / "new", lines_per_shard=3)
    old, new = snapshot(tmp_path / "old"), snapshot(tmp_path / "new")

    def job():
        riffle.shuffle(source, out, lines_per_shard=3, update=update)

    for step in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        if update:
            shutil.copytree(tmp_path / "old", out)
        if not strike(job, step, monkeypatch):
            break
        found = {name: data for name, data in snapshot(out).items() if not name.endswith(".tmp")}
        assert found.items() <= new.items() or (update and found.items() <= old.items())
        if (out / ".riffle/plan.json").exists() and riffle.status(out).complete:
            assert found == new or (update and found == old)
        job()
        assert snapshot(out) == new and riffle.status(out).complete
    assert step > 40
