"""`riffle models` and the lock file, with the real Hub client talking to a small hub on this machine."""

import json
import os
import subprocess

import pytest
from helpers import RIFFLE, cli, without_locks, write_profile
from small_hub import NEW, OLD, small_hub

import riffle
from riffle.annotators import pull
from riffle.annotators.models.lock import Pin
from riffle.annotators.models.source import ModelSource, find_model


@pytest.fixture
def hub(local_models, tmp_path, monkeypatch):
    repositories = {}
    for repository, pin in json.loads(local_models.read_text()).items():
        path = local_models.parent / pin["path"]
        files = {pin["filename"]: path} if path.is_file() else {file.name: file for file in path.iterdir()}
        repositories[repository] = {"pytorch_model.bin": local_models, "model.safetensors": local_models} | files
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    with small_hub(repositories) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.address)
        yield server


def downloads(hub):
    return sorted(path for method, path in hub.requests if method == "GET" and "/resolve/" in path)


def test_pull_fetches_only_what_is_needed_and_then_nothing_touches_the_network(hub, corpus, out, monkeypatch):
    assert "missing" in cli("models", "list").stdout and not hub.requests
    assert "export PRETRAINING_MODEL_MANIFEST=" in cli("models", "pull").stdout
    names = [path.rpartition("/")[2] for path in downloads(hub)]
    assert len(names) == 12 and not {"pytorch_model.bin", "modeling.py"} & set(names)
    assert [path for path in downloads(hub) if "jais" in path] == [f"/core42/jais-13b/resolve/{OLD}/tokenizer.json"]
    lock = json.loads((out.parent / "models.lock.json").read_text())
    assert lock["core42/jais-13b"] == {"revision": OLD, "kind": "tokenizer"}
    assert lock["WebOrganizer/TopicClassifier"] == {"revision": OLD, "kind": "transformers"}
    pinned = {"revision": OLD, "kind": "fasttext", "filename": "PreSelect-classifier.bin"}
    assert lock["hkust-nlp/preselect-fasttext-classifier"] == pinned

    hub.requests.clear()
    hub.latest = NEW
    monkeypatch.setenv("PRETRAINING_MODEL_MANIFEST", "models.lock.json")
    cli("annotate", corpus / "a.jsonl", out, "--profile", "full")
    cli("models", "pull")
    listed = json.loads(cli("models", "list", "--json").stdout)["models"]
    assert [(model["revision"], model["present"], model["pinned"]) for model in listed] == [(OLD, True, True)] * 6
    assert not hub.requests


def test_a_pin_holds_on_another_machine_until_it_is_updated(hub, corpus, out, tmp_path, monkeypatch):
    cli("models", "pull", "--profile", "fast", "--lock-output", "pins.json")
    hub.latest = NEW
    monkeypatch.setenv("PRETRAINING_MODEL_MANIFEST", "pins.json")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "elsewhere"))
    hub.requests.clear()
    cli("annotate", corpus, out, "--profile", "fast")
    assert len(downloads(hub)) == 2 and all(OLD in path for path in downloads(hub))
    cli("models", "pull", "--profile", "fast", "--update")
    refusal = cli("annotate", corpus, out, "--profile", "fast", status=2).stderr
    assert "fasttext_eli5_score" in refusal and OLD in refusal and NEW in refusal


@pytest.mark.parametrize("locks", ["fail", "ignore"])
def test_jobs_that_start_together_download_once_without_file_locks(hub, locks):
    command = [*without_locks(locks), *RIFFLE, "models", "pull", "--profile", "lite", "--tokenizer", "core42/jais-13b"]
    jobs = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(3)]
    assert [job.wait() for job in jobs] == [0, 0, 0]
    assert len(downloads(hub)) == 1


def test_a_gated_missing_or_offline_model_gives_the_remedy_before_any_work(hub, corpus, out, tmp_path):
    def refusal(model, **variables):
        return cli("run", corpus, out, "--tokenizer", model, status=2, env=os.environ | variables).stderr

    hub.gated.add("core42/jais-13b")
    assert "Accept its terms" in refusal("core42/jais-13b")
    assert "Check the name" in refusal("nobody/nothing")
    assert "has no tokenizer.json" in refusal("mlfoundations/fasttext-oh-eli5")
    assert "riffle models pull" in refusal("WebOrganizer/TopicClassifier", HF_HUB_OFFLINE="1")
    (tmp_path / "lock").write_text(json.dumps({"WebOrganizer/TopicClassifier": {"revision": "c" * 40}}))
    assert "has no revision" in refusal("WebOrganizer/TopicClassifier", PRETRAINING_MODEL_MANIFEST="lock")
    assert not out.exists()
    assert "gated" in cli("models", "pull", status=2).stderr and not (tmp_path / "models.lock.json").exists()


def test_pull_keeps_local_copies(hub, local_models, tmp_path):
    hub.gated.add("core42/jais-13b")
    local = {"core42/jais-13b": {"path": os.path.relpath(local_models.parent / "jais", tmp_path)}}
    (tmp_path / "models.lock.json").write_text(json.dumps(local))
    cli("models", "pull", "--update")
    lock = json.loads((tmp_path / "models.lock.json").read_text())
    assert len(lock) == 6 and local.items() <= lock.items()


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (None, "No such file"),
        ("[]", "Cannot read the lock file"),
        ('{"a/b": {"revison": "x"}}', "'a/b'.*revison"),
        ('{"a/b": {"kind": "tokenizer"}}', "pins nothing"),
        ('{"a/b": {"path": "gone"}}', "gone for 'a/b', which does not exist"),
    ],
)
def test_a_bad_lock_file_is_refused(corpus, out, tmp_path, monkeypatch, content, named):
    if content:
        (tmp_path / "lock.json").write_text(content)
    monkeypatch.setenv("PRETRAINING_MODEL_MANIFEST", str(tmp_path / "lock.json"))
    profile = write_profile(tmp_path / "p.toml", {"kind": "tokens", "column": "n", "model": "a/b"})
    with pytest.raises(riffle.RefusedError, match=named):
        riffle.annotate(corpus, out, profile=profile)
    assert not out.exists()


def test_two_files_of_one_repository_stay_apart_under_a_lock_file(hub, local_models, tmp_path, monkeypatch):
    hub.repositories["our/models"] = {name: local_models.parent / name for name in ("eli5.bin", "preselect.bin")}
    entry = {"kind": "fasttext", "model": "our/models", "label": "__label__1"}
    tables = [entry | {"column": name, "file": f"{name}.bin"} for name in ("eli5", "preselect")]
    cli("models", "pull", "--profile", write_profile(tmp_path / "p.toml", *tables))
    monkeypatch.setenv("PRETRAINING_MODEL_MANIFEST", "models.lock.json")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hf/hub"))
    monkeypatch.setattr("riffle.annotators.models.hub.download", None)
    for table in tables:
        assert find_model("our/models", table["file"], tmp_path).path.name == table["file"]


def test_a_relative_path_survives_a_pull_into_another_folder(local_models, tmp_path, monkeypatch):
    monkeypatch.chdir(local_models.parent)
    monkeypatch.setenv("PRETRAINING_MODEL_MANIFEST", local_models.name)
    pull.pull(lock_output=tmp_path / "other.json")
    monkeypatch.setenv("PRETRAINING_MODEL_MANIFEST", str(tmp_path / "other.json"))
    assert all(model["present"] for model in pull.list_models()["models"])


def test_a_local_copy_may_have_another_filename(tmp_path):
    (tmp_path / "mine.bin").touch()
    source = ModelSource("a/b", tmp_path, Pin(path=str(tmp_path), filename="mine.bin"))
    assert source.single_file("theirs.bin") == tmp_path / "mine.bin"
