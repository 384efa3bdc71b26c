"""The SLURM executor in states that a one-node cluster cannot be put in, with a stand-in for SLURM's commands."""

import json
import os
import re
import signal
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import read_rows, snapshot, write_bytes, write_jsonl, write_profile

import riffle
from riffle.cli.slurm_task import run_task
from riffle.engine.call import QueuedPhase
from riffle.engine.executors.slurm import arrays, commands, follow, submit
from riffle.engine.executors.slurm.requeue import requeuing
from riffle.engine.executors.slurm.submission import Submission
from riffle.engine.options import Options
from riffle.formats.files import opening
from riffle.formats.files.listings import Listings

TIMED_OUT = "error: Socket timed out on send/recv operation"
DETACH = {"executor": "slurm", "detach": True}
ALL = {"detach": True, "submit_all": True}


@dataclass
class Job:
    number: str
    words: list
    variables: dict
    states: list
    """Of its tasks, as squeue shows them."""

    def option(self, name):
        return next((word.partition("=")[2] for word in reversed(self.words) if word.startswith(f"--{name}=")), None)


class Scheduler:
    """Queues jobs, and runs a task when the test says so."""

    def __init__(self, monkeypatch):
        self.jobs, self.calls, self.most_queued, self.shown = [], [], 1000, ""
        self.config = "MaxArraySize = 1001\nSelectTypeParameters = CR_CORE_MEMORY"
        self.errors = defaultdict(list)
        """By command, for its next calls. One that starts with "late" comes after the command took effect."""
        self.on_squeue = lambda: None
        self._monkeypatch = monkeypatch

    def answer(self, words, env, **_):
        self.calls.append(" ".join(words))
        error = self.errors[words[0]].pop(0) if self.errors[words[0]] and "--test-only" not in words else ""
        if words[0] == "sbatch" and "--partition=nowhere" in words:
            error = "invalid partition specified: nowhere"
        try:
            output = getattr(self, words[0])(words, env) if not error or error.startswith("late") else ""
        except OverflowError:
            output, error = "", "QOSMaxSubmitJobPerUserLimit"
        return subprocess.CompletedProcess(words, bool(error), "" if error else output, error)

    def sbatch(self, words, env):
        job = Job(str(100 + len(self.jobs)), words, env, [])
        if "--test-only" in words:
            return ""
        job.states = ["PENDING|Priority"] * (int(job.option("array")[2:]) + 1)
        if sum(len(own.states) for own in (*self.jobs, job)) > self.most_queued:
            raise OverflowError
        self.jobs.append(job)
        return job.number + (f";{job.option('clusters').split(',')[-1]}" if job.option("clusters") else "")

    def _reached(self, words):
        cluster = Job("", words, {}, []).option("clusters") or ""
        return [job for job in self.jobs if (job.option("clusters") or "").split(",")[-1] == cluster]

    def squeue(self, words, env):
        if "--format=%F|%o" in words:
            return "\n".join(f"{job.number}|{job.words[-1]}" for job in self._reached(words))
        self.on_squeue()
        named = [job for job in self._reached(words) if job.number in re.findall(r"\d+", " ".join(words))]
        return "\n".join(f"{job.number}|{state}" for job in named for state in job.states if "SQUEUE_STATES" not in env)

    def scancel(self, words, env):
        for job in (job for job in self._reached(words) if job.number in words):
            job.states = [state for state in job.states if "--state=PENDING" in words and "PENDING" not in state]
        return ""

    def scontrol(self, words, env):
        return self.config if "config" in words else self.shown

    def run(self, job, task=0, **variables):
        script = Path(job.words[-1])
        job.states[:1] = ["RUNNING|None"]
        array = {"JOB_ID": job.number, "TASK_ID": task, "TASK_COUNT": 8, "TASK_MIN": 0, "TASK_MAX": 7}
        variables |= {f"SLURM_ARRAY_{name}": value for name, value in array.items()}
        with self._monkeypatch.context() as patch:
            for name, value in (variables | ({"CUDA_VISIBLE_DEVICES": 5} if job.option("gres") else {})).items():
                patch.setenv(name, str(value))
            try:
                return run_task(Submission(script.parent), int(script.stem))
            finally:
                del job.states[:1]


@pytest.fixture
def slurm(monkeypatch):
    scheduler = Scheduler(monkeypatch)
    monkeypatch.setattr(commands, "subprocess", SimpleNamespace(**vars(subprocess) | {"run": scheduler.answer}))
    monkeypatch.setattr(commands, "_FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(submit, "_LEAVING_SECONDS", 0.01)
    monkeypatch.setattr(follow, "_pause", lambda started: None)
    return scheduler


@pytest.fixture
def on_gpus(tmp_path):
    """Keywords for a job that counts on CPUs, and then notes which GPU each row was given."""
    write_bytes(
        tmp_path / "where.py", b"import os\ndef gpu(t):\n    return [os.environ['CUDA_VISIBLE_DEVICES']] * len(t)"
    )
    write_profile(tmp_path / "p.toml", {"kind": "python", "column": "gpu", "function": "where:gpu", "gpu": True})
    return {"profile": tmp_path / "p.toml", "executor": "slurm"}


def error_of(out):
    return riffle.status(out).errors[0]["error"]


def test_a_run_on_cpus_is_one_array_no_wider_than_its_work(slurm, corpus, out):
    riffle.run(corpus, out, dedup=True, calibrate=True, tasks=64, **DETACH)
    assert [job.option("array") for job in slurm.jobs] == ["0-2"]


def test_an_array_is_as_wide_as_the_largest_of_its_phases_needs(slurm):
    phases = [QueuedPhase("a", "count"), QueuedPhase("a", "score", unit_bytes=1 << 20)]
    (array,) = arrays.plan_arrays("a", phases, Options(tasks=64, workers=2), 20 << 20)
    assert [array.width(units) for units in (1, 31, 1000, None)] == [10, 16, 64, 64]


def test_a_task_submits_the_next_array_when_it_is_due(slurm, corpus, out, on_gpus, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(corpus.parent))
    options = {"sbatch": "--qos=low --gres=disk:1 --begin=now+5", "gpu_sbatch": "--partition=gpu", "partition": "cpu"}
    assert riffle.annotate(corpus, out, **on_gpus, **options, detach=True).later_phases == ["annotate"]
    (count,) = slurm.jobs
    slurm.run(count, TMPDIR="/of/this/job", CUDA_VISIBLE_DEVICES="")
    slurm.run(count, 1)
    _, score = slurm.jobs
    asked = [[job.option(name) for name in ("array", "partition", "qos", "gres", "begin")] for job in slurm.jobs]
    assert asked == [["0-2", "cpu", "low", "disk:1", "now+5"], ["0-2", "gpu", "low", "disk:1,gpu:1", None]]
    assert score.variables["TMPDIR"] == str(corpus.parent) and "CUDA_VISIBLE_DEVICES" not in score.variables
    assert not count.states and not any(name.startswith("SLURM_") for name in score.variables)
    slurm.run(score)
    assert {row["gpu"] for row in read_rows(out)} == {"5"} and riffle.status(out).complete


@pytest.mark.parametrize("went_through", [False, True])
def test_another_task_takes_over_from_one_that_dies_while_it_submits(slurm, corpus, out, on_gpus, went_through):
    riffle.annotate(corpus, out, **on_gpus, detach=True)

    def die(words, env):
        del slurm.sbatch
        if went_through:
            slurm.sbatch(words, env)
        raise KeyboardInterrupt

    slurm.sbatch = die
    with pytest.raises(KeyboardInterrupt):
        slurm.run(slurm.jobs[0])
    assert "annotate is due, but was not submitted" in error_of(out)
    slurm.run(slurm.jobs[0], 1)
    assert len(slurm.jobs) == 2 and [job["job"] for job in riffle.status(out).slurm_jobs] == ["100", "101"]


def test_where_nodes_may_not_submit_the_command_that_follows_does(slurm, corpus, out, on_gpus):
    def run_next():
        slurm.on_squeue = lambda: None
        if len(slurm.jobs) == 1:
            slurm.errors["sbatch"] = ["Access/permission denied"]
            with pytest.raises(riffle.RefusedError):
                slurm.run(slurm.jobs[0])
            assert re.search("(?s)not submitted.*permission denied.*--submit-all", error_of(out))
            slurm.on_squeue = run_next
        else:
            slurm.run(slurm.jobs[1])

    slurm.on_squeue = run_next
    summary = riffle.annotate(corpus, out, **on_gpus)
    assert (summary.slurm_jobs, summary.rows_out, summary.units_run) == (["100", "101"], 300, 6)


def test_with_submit_all_no_task_submits_and_a_lost_array_ends_the_chain(slurm, corpus, out, on_gpus):
    riffle.run(corpus, out, **on_gpus, **ALL, calibrate=True, scores="gpu", sbatch="--clusters=a,b")
    asked = [(job.option("dependency"), job.option("clusters")) for job in slurm.jobs]
    assert asked == [(None, "a,b"), ("afterany:100", "b"), ("afterany:101", "b")]
    slurm.run(slurm.jobs[0])
    slurm.jobs[1].states = []
    assert slurm.run(slurm.jobs[2]) == 1 and [job.states for job in slurm.jobs] == [[], [], []]
    assert "job 101 (annotate) was cancelled before it wrote a log" in error_of(out)


def test_the_traceback_of_a_stopped_task_does_not_hide_why_it_was_stopped(slurm, corpus, out):
    logs = Path(riffle.shuffle(corpus, out, **DETACH).logs)
    stack = "Traceback (most recent call last):\n" + '  File "a.py", line 1, in f\n    f()\n' * 9
    (logs / "0-task-0.log").write_text(f"DUE TO TIME LIMIT\n{stack}riffle.cli.main._Terminated\nriffle: Stopped.\n")
    slurm.jobs[0].states.clear()
    assert error_of(out).endswith("DUE TO TIME LIMIT\n  riffle: Stopped.")


def test_an_array_that_is_submitted_as_the_user_cancels_is_cancelled_too(slurm, corpus, out, on_gpus):
    riffle.annotate(corpus, out, **on_gpus, detach=True)
    usual = slurm.sbatch
    slurm.sbatch = lambda *call: Submission.latest_in(out / ".riffle").cancel() or usual(*call)
    slurm.run(slurm.jobs[0])
    assert [job.states for job in slurm.jobs] == [[], []]


@pytest.mark.parametrize(
    ("given", "asked"),
    [
        ("--gres=gpu:a100:2", ["--cpus-per-task=2", "--mem=3248M", "--gres=gpu:a100:2"]),
        ("-G h100:2 --cpus-per-gpu 8 --mem-per-gpu=9G", ["-G", "h100:2", "--cpus-per-gpu", "8", "--mem-per-gpu=9G"]),
        ("--mem-bind=local", ["--mem=1624M", "--mem-bind=local", "--gres=gpu:1"]),
    ],
)
def test_a_users_own_request_for_gpus_stands_in_place_of_riffles(slurm, given, asked):
    options = Options.checked(executor="slurm", gpu_sbatch=given)
    (array,) = arrays.plan_arrays("a", [QueuedPhase("a", "a", gpus=tuple)], options, 0)
    assert array.sbatch[1:] == asked


@pytest.mark.parametrize("option", [{"gpus": 1}, {"gpu_sbatch": "-p gpu"}, {"gpus": 1, "dry_run": True}])
def test_gpus_that_nothing_would_use_are_refused(slurm, corpus, out, option):
    with pytest.raises(riffle.RefusedError, match=r"Nothing in this job would use the GPUs of --gpu.*gpu = true"):
        riffle.annotate(corpus, out, **DETACH, **option)


def test_a_slip_in_the_options_of_a_later_array_is_refused_at_once(slurm, corpus, out, on_gpus):
    with pytest.raises(riffle.RefusedError, match="invalid partition"):
        riffle.annotate(corpus, out, **on_gpus, gpu_sbatch="--partition=nowhere")
    assert not slurm.jobs


def test_a_job_that_waits_for_another_reads_what_that_wrote(slurm, tmp_path, out, on_gpus):
    write_jsonl(tmp_path / "late/a.jsonl", [{"text": "first"}])
    riffle.annotate(tmp_path / "late", out, **on_gpus, detach=True, sbatch="--depend afterok:7")
    write_jsonl(tmp_path / "late/b.jsonl", [{"text": "second"}])
    slurm.run(slurm.jobs[0])
    assert ["afterok:7" in job.words for job in slurm.jobs] == [True, False]
    assert slurm.jobs[1].option("array") == "0-1"


def test_tasks_read_the_listing_that_was_made_on_submitting(slurm, corpus, out, tmp_path, monkeypatch):
    riffle.shuffle(corpus, tmp_path / "local")
    riffle.shuffle(corpus, out, **DETACH)
    monkeypatch.delattr(opening, "find_input")
    slurm.run(slurm.jobs[0])
    assert snapshot(out) == snapshot(tmp_path / "local")


def test_a_listing_keeps_all_that_is_known_of_the_files(tmp_path):
    write_jsonl(tmp_path / "in/year=1999/lang=en/a.jsonl", [{"text": "a"}])
    write_bytes(tmp_path / "in/config.json", b'{"rows": 1}')
    write_bytes(tmp_path / "in/plot.png", b"x")
    with Listings(tmp_path / "kept", is_shared=True):
        kept = opening.open_input(tmp_path / "in")
    assert kept == opening.open_input(tmp_path / "in") and kept.files[0].is_stray and kept.files[1].partition


def test_a_file_that_changed_in_the_queue_is_not_read_in_part(slurm, corpus, out):
    riffle.shuffle(corpus, out, **DETACH)
    with open(corpus / "a.jsonl", "a") as file:
        file.write('{"text": "more"}\n')
    with pytest.raises(riffle.DataError, match=r"a\.jsonl: changed"):
        slurm.run(slurm.jobs[0])
    assert not slurm.jobs[0].states


def test_a_fault_of_one_node_leaves_the_other_tasks_queued(slurm, corpus, out, monkeypatch):
    def fail(**_):
        raise riffle.RiffleError("No GPU is visible on this node.")

    riffle.shuffle(corpus, out, **DETACH)
    monkeypatch.setattr(riffle, "shuffle", fail)
    with pytest.raises(riffle.RiffleError):
        slurm.run(slurm.jobs[0])
    assert len(slurm.jobs[0].states) == 2


@pytest.mark.parametrize("clusters", [None, "--clusters=a,b"])
@pytest.mark.parametrize("error", [TIMED_OUT, f"late {TIMED_OUT}"])
def test_a_controller_that_times_out_is_asked_again_and_gets_one_job(slurm, corpus, out, error, clusters):
    slurm.errors.update(sbatch=[error], scontrol=[TIMED_OUT] * 2, squeue=[TIMED_OUT])
    for _ in range(2):
        assert riffle.shuffle(corpus, out, **DETACH, sbatch=clusters).slurm_jobs == ["100"]
    assert [job.option("mem") for job in slurm.jobs] == ["1624M"]


def test_a_controller_that_stays_silent_costs_no_job(slurm, corpus, out, monkeypatch):
    monkeypatch.setattr(commands, "_PATIENCE_SECONDS", 0.01)
    slurm.errors["squeue"] = [TIMED_OUT] * 100
    with pytest.raises(riffle.RiffleError, match=r"no answer.*left as they are"):
        riffle.shuffle(corpus, out, executor="slurm")
    assert slurm.jobs[0].states


def test_an_array_is_narrowed_to_fit_the_users_limit(slurm, corpus, out, tmp_path):
    slurm.most_queued = 1
    riffle.shuffle(corpus, out, **DETACH)
    assert slurm.jobs[0].option("array") == "0-0"
    with pytest.raises(riffle.RefusedError, match="fewer of your jobs"):
        riffle.shuffle(corpus, tmp_path / "second", **DETACH)


def test_only_a_job_with_tasks_to_come_is_followed_whatever_the_users_defaults(slurm, corpus, out, monkeypatch):
    monkeypatch.setenv("SQUEUE_STATES", "RUNNING")
    assert [riffle.shuffle(corpus, out, **DETACH).slurm_jobs for _ in range(2)] == [["100"], ["100"]]
    slurm.jobs[0].states = ["COMPLETING|None"]
    assert riffle.shuffle(corpus, out, **DETACH).slurm_jobs == ["101"]


def pending_for(slurm, *reasons):
    """Each look at the queue shows the next of them, and the last stays."""
    left = list(reasons)

    def show():
        slurm.jobs[0].states = [f"PENDING|{left.pop(0)}"] if left else slurm.jobs[0].states

    slurm.on_squeue = show


@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.parametrize(
    "reason", ["QOSMaxGRESPerNode", "QOSMaxCpuPerNode", "MaxMemPerLimit", "InvalidQOS", "launch failed requeued held"]
)
def test_a_reason_that_lasts_cancels_the_job(slurm, corpus, out, monkeypatch, reason, detach):
    monkeypatch.setattr(follow, "_LASTING_SECONDS", 0.01)
    pending_for(slurm, reason)
    with pytest.raises(riffle.RiffleError, match=f"(?s){reason}.*was cancelled"):
        riffle.shuffle(corpus, out, executor="slurm", detach=detach)
    assert not slurm.jobs[0].states


@pytest.mark.parametrize(
    ("reasons", "accounts"),
    [(["InvalidAccount", "Priority"], "slurmdbd"), (["InvalidAccount"], "none"), (["QOSMaxGRESPerUser"], "slurmdbd")],
)
def test_a_reason_that_passes_cancels_nothing(slurm, corpus, out, monkeypatch, reasons, accounts):
    monkeypatch.setattr(follow, "_LASTING_SECONDS", 0)
    slurm.config += f"\nAccountingStorageType = accounting_storage/{accounts}"
    pending_for(slurm, *reasons)
    riffle.shuffle(corpus, out, **DETACH)
    assert slurm.jobs[0].states and not riffle.status(out).errors


def test_status_names_a_detached_job_only_if_all_of_it_is_stuck(slurm, corpus, out):
    riffle.shuffle(corpus, out, **DETACH, sbatch="-Mfar")
    slurm.jobs[0].states = ["PENDING|QOSMaxGRESPerJob", "RUNNING|None"]
    assert not riffle.status(out).errors
    slurm.jobs[0].states.pop()
    assert re.search("(?s)job 100 can never start.*scancel --clusters=far 100", error_of(out)) and slurm.jobs[0].states


@pytest.mark.parametrize(
    ("number", "shown", "has_progress", "is_requeued"),
    [
        (signal.SIGUSR1, "", True, True),
        (signal.SIGUSR1, "", False, False),
        (signal.SIGTERM, "JobState=COMPLETING Reason=TimeLimit", True, True),
        (signal.SIGTERM, "StartTime=2025-01-02T10:00:00 PreemptTime=2025-01-02T11:00:00", True, True),
        (signal.SIGTERM, "StartTime=2025-01-02T12:00:00 PreemptTime=2025-01-02T11:00:00", True, False),
        (signal.SIGTERM, "Reason=None StartTime=2025-01-02T10:00:00 PreemptTime=None", True, False),
    ],
    ids=["warned", "warned without progress", "out of time", "preempted", "preempted in another life", "cancelled"],
)
def test_a_task_requeues_itself(slurm, corpus, out, monkeypatch, number, shown, has_progress, is_requeued):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "100")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    records = out / ".riffle/records/count"
    write_bytes(out / ".riffle/plan.json", b"{}"), write_bytes(records / "a.json", b"{}"), os.utime(records, (0, 0))
    slurm.shown, stopped = shown, []
    usual = signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
    with requeuing(out):
        if has_progress:
            write_bytes(records / "b.json", b"{}")
        signal.raise_signal(number)
    signal.signal(signal.SIGTERM, usual)
    assert ("scontrol requeue 100_2" in slurm.calls, bool(stopped)) == (is_requeued, number == signal.SIGTERM)


def test_a_submission_of_the_first_release_is_shown_and_then_replaced(slurm, corpus, out):
    folder = out / ".riffle/slurm/20250101-000000-abcd"
    steps = [{"stage": "shuffle", "phase": name, "needs_gpus": False, "threads": 1} for name in ("count", "scatter")]
    for name, content in {
        "call": {"identity": "0", "function": "shuffle", "arguments": {}, "steps": steps},
        "jobs": {"jobs": ["7", "8"]},
        "0.done": {"summary": {"paused": True}},
    }.items():
        write_bytes(folder / f"{name}.json", json.dumps({"format": 1, **content}).encode())
    write_bytes(folder / "shuffle-scatter-0.log", b"DUE TO TIME LIMIT")
    assert re.search(r"(?s)job 8 \(shuffle: scatter\) was cancelled.*DUE TO TIME LIMIT", error_of(out))
    with pytest.raises(riffle.RefusedError, match="Another version"):
        run_task(Submission(folder), 1)
    riffle.shuffle(corpus, out, **DETACH)
    slurm.run(slurm.jobs[0])
    assert riffle.status(out).complete
