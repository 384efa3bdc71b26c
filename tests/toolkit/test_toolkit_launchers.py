"""The shell launchers and the console scripts. `.ci/check-install` runs those of an installed wheel."""

import json
import os
import shutil
import subprocess
import sys
from importlib import import_module

import pytest
from helpers import ROOT, read_rows, write_bytes, write_parquet

import riffle
from riffle.cli import toolkit

# Stands in for Python: notes its arguments, and fails for a folder named `bad`.
RECORDER = b"""#!/bin/sh
printf '%s\\0' "$@" >>"$CALLS"
printf '\\1' >>"$CALLS"
case $3 in */bad) exit 7 ;; esac
"""
AWKWARD = ["two words", "$(touch pwned)", "*", "it's", ""]


@pytest.fixture
def launch(tmp_path):
    """Gives the exit status, the arguments of each Python that was started, and the messages."""
    write_bytes(tmp_path / "my env/python3", RECORDER).chmod(0o755)
    (tmp_path / "job").mkdir()

    def launch(launcher, *words, **variables):
        calls = write_bytes(tmp_path / "calls", b"")
        copy = shutil.copy(ROOT / "compat" / launcher, tmp_path / "slurm_script")  # As sbatch runs it.
        variables = {"PYTHON": str(tmp_path / "my env/python3"), "CALLS": str(calls)} | variables
        done = subprocess.run([copy, *words], cwd=tmp_path / "job", env=os.environ | variables, capture_output=True)
        started = [call.split("\0")[:-1] for call in calls.read_text().split("\1")[:-1]]
        return done.returncode, started, done.stderr.decode()

    return launch


@pytest.mark.parametrize(
    ("launcher", "module"),
    [
        ("annotate/annotate_v2.sh", "annotate.annotate_v2"),
        ("shuffle/shuffle_1stpass.sh", "shuffle.shuffle_1stpass_large_strings"),
        ("shuffle/shuffle_2ndpass.sh", "shuffle.shuffle_2ndpass"),
    ],
)
def test_a_launcher_hands_on_its_arguments_and_the_exit_status(launch, tmp_path, launcher, module):
    assert launch(launcher, *AWKWARD) == (0, [["-m", module, *AWKWARD]], "")
    assert launch(launcher, "a/bad", PYTHON="", PATH=str(tmp_path / "my env"))[0] == 7


def annotation(name, *options):
    return ["-m", "annotate.annotate_v2", f"--input-dir=-in [1]/{name}", f"--output-dir=-in [1]/out/{name}", *options]


def test_each_subfolder_is_annotated_in_turn_up_to_the_first_failure(launch, tmp_path):
    root, command = tmp_path / "job/-in [1]", ("annotate/annotate_v2_all.sh", "-in [1]", "-in [1]/out")
    for name in ("a $(touch pwned)", "a *", "c\nd", ".cache", "out"):
        (root / name).mkdir(parents=True)
    (root / "README").touch()
    (root / "link").symlink_to("a *")
    status, started, said = launch(*command, *AWKWARD, LC_ALL="C")
    assert started == [annotation(name, *AWKWARD) for name in ("a $(touch pwned)", "a *", "c\nd", "link")]
    assert status == 0 and "hidden folder -in [1]/.cache/" in said and not list(tmp_path.rglob("pwned"))
    (root / "bad").mkdir()
    status, started, _ = launch(*command)
    assert (status, started[2:]) == (7, [annotation("bad")])


def test_a_hidden_subfolder_that_has_jsonl_is_annotated(launch, tmp_path):
    for name in (".extra/deep/a.jsonl", ".cache/download/a.jsonl.metadata", "web/a.jsonl"):
        write_bytes(tmp_path / "job/-in [1]" / name, b"")
    status, started, _ = launch("annotate/annotate_v2_all.sh", "-in [1]", "-in [1]/out")
    assert (status, started) == (0, [annotation("web"), annotation(".extra")])
    (tmp_path / "out/.extra/.riffle/rosters").mkdir(parents=True)
    assert [phase["output"] for phase in riffle.status(tmp_path / "out").phases] == [str(tmp_path / "out/.extra")]


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "usage"), (["."], "usage"), ([".", ""], "usage"), (["no", "out"], "not a folder"), ([".", "o"], "no subf")],
)
def test_nothing_to_annotate_is_exit_status_2(launch, tmp_path, words, message):
    (tmp_path / "job/a.jsonl").touch()
    status, started, said = launch("annotate/annotate_v2_all.sh", *words)
    assert (status, started) == (2, []) and message in said


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs PYTHONSAFEPATH")
def test_the_launchers_shuffle_from_within_the_toolkits_checkout(launch, tmp_path):
    write_bytes(tmp_path / "job/shuffle/__init__.py", b"raise SystemExit('the old code')")
    write_parquet(tmp_path / "job/my rows/a.parquet", {"text": ["one", "two"]})
    variables = {"PYTHON": sys.executable, "SLURM_ARRAY_TASK_ID": "1", "SLURM_ARRAY_TASK_COUNT": "2"}
    for command in (["shuffle_1stpass.sh", "my base", "my rows", "4096"], ["shuffle_2ndpass.sh", "--base", "my base"]):
        status, _, said = launch(f"shuffle/{command[0]}", *command[1:], **variables)
        assert status == 0, said
    assert sorted(row["text"] for row in read_rows(tmp_path / "job/my base/_jsonl")) == ["one", "two"]


@pytest.mark.parametrize(
    ("script", "module"),
    [
        ("pretraining-annotate", "annotate.annotate_v2"),
        ("pretraining-classify", "annotate.classify"),
        ("pretraining-count", "annotate.count_docs"),
        ("pretraining-shuffle", "shuffle.shuffle_2ndpass"),
        ("pretraining-salvage", "shuffle.salvage_parquet"),
        ("pretraining-download-models", "tools.download_models"),
    ],
)
def test_a_console_script_is_its_module_under_its_own_name(script, module, monkeypatch):
    (line,) = (line for line in (ROOT / "pyproject.toml").read_text().splitlines() if line.startswith(f"{script} = "))
    command = getattr(toolkit, json.loads(line.partition(" = ")[2]).removeprefix("riffle.cli.toolkit:"))
    assert command is import_module(module).main and command.module == module
    monkeypatch.setattr(sys, "argv", [f"/env/bin/{script}"])
    assert command.parser().format_usage().startswith(f"usage: {script} ")
