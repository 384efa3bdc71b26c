"""On a real SLURM."""

import json
import re
import shlex
import signal
import sys
import time

import psutil
import pytest
from clusters import ARRAY_LIMIT, slurm_cluster
from helpers import RIFFLE, hub_tokenizer, snapshot, wait_until, without_locks, write_bytes

import riffle

pytestmark = pytest.mark.xdist_group("slurm")
SUBMIT = ("--executor", "slurm", "--tasks", 2)
IMPATIENT = (
    *(sys.executable, "-c"),
    "from riffle.cli.main import main; from riffle.engine.executors.slurm import follow\n"
    "follow._LASTING_SECONDS = 0.5; raise SystemExit(main())",
)


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster() as place:
        yield place


@pytest.fixture
def slurm(cluster):
    yield cluster
    try:
        wait_until(lambda: not queue(cluster), seconds=20)
    finally:
        cluster.run("scancel", "--user=root")


def queue(cluster):
    return cluster.run("squeue", "--noheader", "--array", "--format=%i %T %j").stdout.splitlines()


@pytest.mark.parametrize(
    ("array", "launcher", "locks"),
    [("0-2", [], "ignore"), ("0-2%1", [], "fail"), ("0-1", ["srun", "--output=%a-%t.json", "--error=/dev/null"], None)],
    ids=["array", "throttled", "srun in an array"],
)
def test_an_array_that_the_user_submits_does_the_job_once(slurm, job, out, tmp_path, array, launcher, locks):
    command = "--wrap", shlex.join(map(str, [*launcher, *without_locks(locks), *job.command(out)]))
    submit = (
        "sbatch",
        f"--array={array}",
        f"--ntasks={2 if launcher else 1}",
        f"--chdir={tmp_path}",
        f"--output={tmp_path}/%a.json",
    )
    slurm.run(*submit, "--error=/dev/null", *command)
    wait_until(lambda: time.sleep(0.2) or not queue(slurm))
    job.check(out)
    done = [json.loads(line) for log in tmp_path.glob("*.json") for line in log.read_text().splitlines()]
    assert sorted(summary["rank"] for summary in done) == list(range(4 if launcher else 3))
    assert sum(summary["units_run"] for summary in done) == job.units


def test_run_is_one_command_whatever_the_path_and_the_array_limit(slurm, job, tmp_path):
    folder = tmp_path / 'it\'s "a" $(touch pwned) `x` $HOME %j;'
    folder.mkdir()
    command = job.command("o u't", "--executor", "slurm", "--tasks", 50, "--time", 10, "--sbatch=--comment='a b'")
    # As when it is submitted from inside a job.
    parent = {"SLURM_ARRAY_TASK_ID": "9", "SLURM_CPUS_PER_TASK": "64", "RANK": "5"}
    summary = json.loads(slurm.run(*without_locks("fail"), *command, cwd=folder, env=parent).stdout)
    job.check(folder / "o u't")
    assert (summary["units_run"], summary["units_reused"], summary["rows_out"]) == (job.units, 0, 320)
    assert summary["stages"]["annotate"]["units_run"] == 16 and len(summary["slurm_jobs"]) == 1
    shown = slurm.run("scontrol", "show", "job", summary["slurm_jobs"][0]).stdout
    assert "TimeLimit=00:10:00" in shown and "Comment=a b" in shown and f"ArrayTaskId={ARRAY_LIMIT} " not in shown
    assert [path.name for path in tmp_path.iterdir()] == [folder.name] and len(list(folder.iterdir())) == 1
    assert "slurm_jobs" not in json.loads(slurm.run(*command, cwd=folder).stdout)


def test_tasks_requeue_themselves_when_warned_or_preempted_but_not_when_cancelled(slurm, job, out):
    job.hold()
    command = job.command(out, "--executor", "slurm", "--tasks", 3)
    (array,) = json.loads(slurm.run(*command, "--detach").stdout)["slurm_jobs"]
    job.wait_for_workers(3)
    # A task that started late has seen no unit end.
    next(out.glob("annotated/.riffle/records/*")).touch()
    assert "to shuffle: gather: 3 running" in slurm.run(*RIFFLE, "status", out, status=1).stdout
    slurm.run("scancel", f"{array}_0")
    slurm.run("scancel", "--batch", "--signal=USR1", f"{array}_2")
    wait_until(lambda: sorted(queue(slurm)) == [f"{array}_1 RUNNING riffle-run", f"{array}_2 PENDING riffle-run"])
    slurm.run("sbatch", "--partition=urgent", "--cpus-per-task=8", "--output=/dev/null", "--wrap=true")
    wait_until(lambda: sorted(queue(slurm)) == [f"{array}_{task} PENDING riffle-run" for task in (1, 2)])
    time.sleep(2)  # SLURM drops a task that starts again within the second in which it was stopped.
    slurm.run("scontrol", "update", f"job={array}_1", "StartTime=now")
    job.release()
    assert json.loads(slurm.run(*command).stdout)["slurm_jobs"] == [array]
    job.check(out)


def test_a_job_waits_for_the_one_that_writes_its_input(slurm, corpus, out, tmp_path):
    copy = "--wrap", shlex.join(["cp", "-r", str(corpus), str(tmp_path / "late")])
    first = slurm.run("sbatch", "--parsable", "--hold", "--output=/dev/null", *copy).stdout.strip()
    slurm.run(*RIFFLE, "shuffle", tmp_path / "late", out, *SUBMIT, f"--sbatch=--dependency=afterok:{first}", "--detach")
    script = str(next(out.glob(".riffle/slurm/*/0.sh")))
    lost = f"from riffle.engine.executors.slurm.commands import find; print(find({script!r}, '').number)"
    assert slurm.run(sys.executable, "-c", lost).stdout == f"{int(first) + 1}\n"
    slurm.run("scontrol", "release", first)
    wait_until(lambda: time.sleep(0.2) or not queue(slurm))
    riffle.shuffle(corpus, tmp_path / "local")
    assert snapshot(out) == snapshot(tmp_path / "local")


def test_a_failed_job_is_reported_with_its_log_and_the_rerun_continues(slurm, corpus, out, tmp_path):
    write_bytes(corpus / "z.jsonl", b"{}\nnope\n")
    errors = slurm.run(*RIFFLE, "shuffle", corpus, out, *SUBMIT, status=1).stderr
    assert "z.jsonl, line 2" in errors and "Traceback" not in errors
    assert "z.jsonl, line 2" in (tmp_path / errors.rpartition("Its log: ")[2].strip()).read_text()
    write_bytes(corpus / "z.jsonl", b"{}\n")
    command = *RIFFLE, "shuffle", corpus, out, *SUBMIT, "--scratch", tmp_path / "scratch", "--json"
    assert json.loads(slurm.run(*without_locks("ignore"), *command).stdout)["units_reused"] == 3
    riffle.shuffle(corpus, tmp_path / "local")
    assert snapshot(out) == snapshot(tmp_path / "local")


@pytest.mark.parametrize("how", ["followed", "detached", "interrupted"])
def test_a_cancelled_job_is_reported_and_leaves_nothing_pending(slurm, job, out, how):
    job.hold()
    process = slurm.start(*job.command(out, "--executor", "slurm", "--tasks", 1, *["--detach"] * (how == "detached")))
    job.wait_for_workers(1)
    if how == "interrupted":
        psutil.Process(process.pid).children()[0].send_signal(signal.SIGINT)
    else:
        slurm.run("scancel", "--name=riffle-run")
    errors = process.communicate()[1]
    wait_until(lambda: not queue(slurm))
    if how == "detached":
        errors = slurm.run(*RIFFLE, "status", out, status=1).stdout
    assert process.returncode == {"followed": 1, "detached": 0, "interrupted": 130}[how]
    assert how == "interrupted" or ("cancelled" in errors and "0-task-0.log" in errors)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--partition", "nowhere"], "partition"),
        (["--partition", "brief", "--time", "60"], "can never start"),
        (["--workers", "99"], "CPU|PartitionConfig|configuration"),
        (["--sbatch=--array=0-9"], "sets --array itself"),
    ],
)
def test_a_job_that_can_never_start_is_refused(slurm, corpus, out, options, named):
    assert re.search(named, slurm.run(*IMPATIENT, "shuffle", corpus, out, *SUBMIT, *options, status=2).stderr)


def test_a_changed_plan_is_refused_before_anything_is_submitted(slurm, corpus, out):
    riffle.shuffle(corpus, out)
    assert "--seed was 42" in slurm.run(*RIFFLE, "shuffle", corpus, out, *SUBMIT, "--seed", 1, status=2).stderr
    assert not (out / ".riffle/slurm").exists()


def test_options_of_slurm_need_its_executor(corpus, out):
    with pytest.raises(riffle.RefusedError, match="--partition is for SLURM"):
        riffle.shuffle(corpus, out, partition="main")


@pytest.mark.parametrize("cpus", ["--cpus-per-task=3", "-c 3"])
def test_memory_is_asked_for_each_cpu_that_is_passed_through(slurm, corpus, out, cpus):
    slurm.run(*RIFFLE, "annotate", corpus, out, *SUBMIT, "--memory", "400MB", f"--sbatch=--hold {cpus}", "--detach")
    asked = slurm.run("squeue", "--noheader", "--format=%c %m").stdout
    slurm.run("scancel", "--user=root")
    assert asked.split() == ["3", "3000M"]


@pytest.mark.parametrize("memory", ["--mem=2000M", "--mem-per-cpu=1000M"])
def test_workers_fit_the_memory_of_the_job_where_no_control_group_shows_it(slurm, memory, tmp_path):
    script = "from riffle.engine.machine import *; print(Share.of(Options(), LIGHT).workers)"
    command = shlex.join([sys.executable, "-c", script])
    slurm.run("sbatch", "--cpus-per-task=2", memory, f"--output={tmp_path}/workers", "--wrap", command)
    wait_until(lambda: not queue(slurm))
    assert (tmp_path / "workers").read_text() == "1\n"


RECIPE = """
[source.pages]
path = "in"
[[step]]
kind = "language"
[[step]]
kind = "clean"
[[step]]
kind = "dedup"
near = true
[[step]]
kind = "python"
column = "gpus"
function = "where:gpus"
gpu = true
[[step]]
kind = "lite"
column = "edu"
[[step]]
kind = "keep"
top = 0.8
by = "edu"
[output]
shares = { pages = 1 }
lines_per_shard = 50
token_files = "megatron"
tokenizer = "TOKENIZER"
"""


def test_a_detached_recipe_goes_from_cpus_to_gpus_and_back_and_gives_the_same_bytes(
    slurm, corpus, out, tmp_path, monkeypatch
):
    (tmp_path / "r.toml").write_text(RECIPE.replace("TOKENIZER", str(hub_tokenizer("openai-community/gpt2"))))
    (tmp_path / "where.py").write_text("def gpus(texts):\n    return [len(text) for text in texts]")
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "0")
        riffle.build(tmp_path / "r.toml", out, workers=1)
    local = snapshot(out.rename(tmp_path / "local"))  # Megatron's list of prefixes holds the output's path.
    slurm.run(*RIFFLE, "build", "r.toml", out, *SUBMIT, "--gpu-sbatch=--comment=gpus", "--detach", cwd=tmp_path)
    wait_until(lambda: time.sleep(0.5) or not queue(slurm), seconds=200)
    assert snapshot(out) == local and riffle.status(out).complete
    asked = slurm.run("squeue", "-h", "--states=all", "--name=riffle-build,riffle-build-gpu", "-S", "i", "-o", "%k %b")
    assert [("gpus" in line, "gpu:1" in line) for line in asked.stdout.splitlines()] == [(0, 0), (1, 1), (0, 0)]
