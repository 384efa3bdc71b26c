"""The SLURM executor in states that a one-node cluster cannot be put in, with stand-ins for SLURM's commands."""

import os

import pytest

import riffle
from riffle.cli.slurm_task import run_task
from riffle.engine.call import QueuedPhase
from riffle.engine.executors.slurm import commands, follow
from riffle.engine.executors.slurm.submission import Submission

SQUEUE = """#!/bin/sh
env >"$0.env"
[ -e "$0.lines" ] && cat "$0.lines" && rm "$0.lines"
exit 0
"""


class Scheduler:
    """Shows a queue once, and notes what is cancelled."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        for name, script in {"squeue": SQUEUE, "scancel": '#!/bin/sh\necho "$@" >>"$0.calls"\n'}.items():
            (folder / name).write_text(script)
            (folder / name).chmod(0o755)
        (folder / "scancel.calls").touch()

    def show(self, *lines):
        (self.folder / "squeue.lines").write_text("\n".join(lines))

    def cancelled(self):
        return (self.folder / "scancel.calls").read_text().replace("--quiet ", "").splitlines()


@pytest.fixture
def scheduler(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return Scheduler(tmp_path / "bin")


@pytest.fixture
def submission(out):
    made = Submission.new(out / ".riffle")
    made.describe("identity", "annotate", {}, [QueuedPhase("annotate", "count"), QueuedPhase("annotate", "annotate")])
    made.note_jobs(["1", "2"])
    return made


def test_a_users_defaults_for_squeue_and_scancel_do_not_apply(scheduler, monkeypatch):
    for name in ("SQUEUE_STATES", "SCANCEL_INTERACTIVE", "SBATCH_ACCOUNT"):
        monkeypatch.setenv(name, "x")
    commands.queued(["1"])
    passed = (scheduler.folder / "squeue.env").read_text().splitlines()
    assert "SBATCH_ACCOUNT=x" in passed and not {"SQUEUE_STATES=x", "SCANCEL_INTERACTIVE=x"} & set(passed)


def test_a_job_that_is_only_ending_is_not_one_to_follow(scheduler):
    scheduler.show("1|COMPLETING|None")
    assert not commands.queued(["1"])
    scheduler.show("1|COMPLETING|None")
    assert commands.queued(["1"], ending=True)


def test_a_task_that_slurm_holds_stops_the_job_only_if_no_other_is_left(scheduler, submission, out):
    held = "1|PENDING|launch failed requeued held"
    scheduler.show(held, "1|RUNNING|None")
    follow.refuse_if_stuck(submission, commands.queued(["1"]))
    assert not scheduler.cancelled()
    scheduler.show(held)
    with pytest.raises(riffle.RiffleError, match=r"requeued held.*run the same command"):
        follow.follow(submission, out, shown=False)
    for phase in range(2):
        submission.note_done(phase, {"rows_out": 1})
    scheduler.show(held)
    assert follow.follow(submission, out, shown=False) == {"rows_out": 1}


def test_a_failure_names_a_log_of_its_own_phase(submission):
    submission.log(0, "0").write_text("Done.")
    assert "before it wrote a log" in str(follow.failure_of(submission, 1))


def test_a_task_cancels_the_chain_for_bad_input_but_not_for_a_fault_of_its_node(scheduler, submission, monkeypatch):
    def fail(**_):
        raise error

    monkeypatch.setattr(riffle, "annotate", fail)
    for error, cancelled in [
        (riffle.RiffleError("PyTorch sees no GPU on this node."), []),
        (riffle.DataError("a.jsonl, line 1", "a.jsonl"), ["--state=PENDING 1 2"]),
    ]:
        with pytest.raises(type(error)):
            run_task(submission, 0)
        assert scheduler.cancelled() == cancelled


def test_tasks_that_are_pending_when_their_phase_is_done_do_not_delay_the_next(scheduler, submission, monkeypatch):
    monkeypatch.setattr(riffle, "annotate", lambda **_: {})
    assert run_task(submission, 0) == 0
    assert scheduler.cancelled() == ["--state=PENDING 1"]


def test_status_names_a_detached_job_that_can_never_start(scheduler, submission, out):
    scheduler.show("2|PENDING|QOSMaxGRESPerJob")
    assert "job 2 can never start (QOSMaxGRESPerJob)" in riffle.status(out).errors[0]["error"]
    assert not scheduler.cancelled()
