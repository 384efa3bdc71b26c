"""Downloads, the Hub's errors and offline use, with the real client talking to a small hub on this machine."""

import errno
import fcntl
import hashlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import huggingface_hub
import pytest
from helpers import wait_until, without_locks, write_bytes
from huggingface_hub import constants, file_download, hf_api
from small_hub import NEW, OLD, small_hub
from tokenizers import Tokenizer, models, pre_tokenizers

import riffle
from riffle.annotators import pull
from riffle.annotators.encoder.checkpoint import fetch_checkpoint, tokenizer_file
from riffle.annotators.models import asking
from riffle.annotators.models.source import find_model, open_model
from riffle.steps.tokenize.settings import settle_tokenizer

MODEL = "some/model"
WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "One", "one"]
NODE = """
import pathlib, socket, sys
socket.gethostname = lambda: sys.argv[1]
from riffle.annotators.models.source import find_model
print(find_model("some/model", "weights", pathlib.Path()).path.read_text())
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It holds a tokenizer whose tokens of both ends only its config tells."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<|endoftext|>", "<stop>", "<start>"])
    config = {"eos_token": "<stop>", "bos_token": "<start>", "add_bos_token": True}
    files = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(config), "weights": "1 2 3"}
    with small_hub({MODEL: {}}) as server:
        server.files, server.cache = server.repositories[MODEL], tmp_path / "hf/hub"
        server.files |= {name: write_bytes(tmp_path / "model" / name, text.encode()) for name, text in files.items()}
        point_at(server.address, monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        set_offline(False, monkeypatch)
        monkeypatch.setattr(asking, "_PAUSES", (0, 0))
        monkeypatch.chdir(tmp_path)
        yield server
    drop_sessions()


def drop_sessions():
    """Before version 1, the client reads the offline mode only as it opens a session, and keeps that."""
    getattr(huggingface_hub.utils, "reset_sessions", lambda: None)()


def set_offline(is_offline, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    drop_sessions()


def point_at(address, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", address)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    for module in (constants, file_download):  # Older clients have a copy in the latter.
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(hf_api.api, "endpoint", address)


@pytest.fixture(params=["offline mode", "no connection"])
def disconnect(request, hub, monkeypatch):
    def disconnect():
        hub.shutdown()
        hub.server_close()
        set_offline(request.param == "offline mode", monkeypatch)

    return disconnect


def weights():
    return find_model(MODEL, "weights", Path()).path


def ends(*, bos=True, eos=None):
    settings = settle_tokenizer(MODEL, "megatron", bos, eos, "text")
    return settings.bos_ids, settings.eos


def start_node(hub, name, *before):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    variables |= {"HF_ENDPOINT": hub.address, "HF_HOME": str(hub.cache.parent), "HF_HUB_DISABLE_TELEMETRY": "1"}
    variables |= {"RIFFLE_CLAIM_TIMEOUT": "0.5", "RIFFLE_CACHE": str(hub.cache.parent / name)}
    command = [*before, sys.executable, "-c", NODE, name]
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True, start_new_session=True)


@pytest.mark.parametrize(("locks", "fate"), [("fail", signal.SIGKILL), (None, signal.SIGSTOP)])
def test_a_download_survives_a_node_that_dies_or_stalls(hub, locks, fate):
    wrapper, has_asked, may_send = without_locks(locks) if locks else [], threading.Event(), threading.Event()
    hub.before_sending = lambda: hub.requests[-1][1].endswith("weights") and (has_asked.set(), may_send.wait(60))
    with start_node(hub, "first", *wrapper) as first:
        try:
            assert has_asked.wait(60)
            wait_until(lambda: list(hub.cache.rglob("*.incomplete")))
            os.killpg(first.pid, fate)
            may_send.set()
            assert start_node(hub, "second", *wrapper).communicate(timeout=60)[0] == "1 2 3\n"
            assert not list(hub.cache.rglob("*.incomplete"))
        finally:
            first.send_signal(signal.SIGCONT)
        assert first.communicate(timeout=60)[0] == ("1 2 3\n" if fate == signal.SIGSTOP else "")


@pytest.mark.timeout(30)
def test_a_lock_that_is_never_released_holds_up_nothing(hub):
    name = f".locks/models--some--model/{hashlib.sha1(b'1 2 3').hexdigest()}.lock"
    with open(write_bytes(hub.cache / name, b"")) as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert weights().read_text() == "1 2 3"


@pytest.mark.parametrize("missing", ["fcntl.flock", "pathlib.Path.symlink_to"])
def test_a_mount_needs_neither_locks_nor_links(hub, monkeypatch, missing):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(missing, refuse)
    assert weights().read_text() == "1 2 3"


def test_the_client_takes_the_cache_for_its_own_and_a_new_revision_fetches_only_what_changed(hub):
    assert str(weights()) == huggingface_hub.hf_hub_download(MODEL, "weights", local_files_only=True)
    pull.pull(profile="lite", tokenizer=MODEL)
    hub.latest = NEW
    hub.files["tokenizer_config.json"].write_text("{}")
    hub.requests.clear()
    assert pull.pull(profile="lite", tokenizer=MODEL, update=True)["models"][0]["revision"] == NEW
    fetched = [path for method, path in hub.requests if method == "GET" and "/resolve/" in path]
    assert fetched == [f"/{MODEL}/resolve/{NEW}/tokenizer_config.json"]
    scanned = huggingface_hub.scan_cache_dir(hub.cache)
    (repository,) = scanned.repos
    assert not scanned.warnings and repository.refs["main"].commit_hash == NEW and repository.nb_files == 4


@pytest.mark.parametrize("status", [403, 404, 429, 503])
def test_an_error_of_the_hub_never_changes_the_tokens_around_a_text(hub, status):
    hub.troubles["tokenizer_config.json"] = itertools.repeat(status)
    with pytest.raises(riffle.RefusedError, match=rf"tokenizer_config\.json.*status {status}.*--eos"):
        ends(bos=False)
    with pytest.raises(riffle.RefusedError, match=rf"tokenizer_config\.json.*status {status}.*--no-bos"):
        ends(eos="<stop>")
    assert ends(bos=False, eos="<stop>") == ((), "<stop>")
    hub.troubles.clear()
    assert ends() == ((3,), "<stop>")


def test_a_mirror_may_answer_a_bare_404_for_a_file_that_the_model_lacks(hub, disconnect):
    del hub.files["tokenizer_config.json"]
    hub.troubles |= dict.fromkeys(["tokenizer_config.json", "special_tokens_map.json"], itertools.repeat(404))
    hub.troubles[OLD] = itertools.repeat(403)  # The list of its files, without which nothing is known.
    with pytest.raises(riffle.RefusedError, match=r"tokenizer_config\.json.*status 404"):
        ends()
    del hub.troubles[OLD]
    pull.pull(profile="lite", tokenizer=MODEL)
    disconnect()
    assert ends() == ((), "<|endoftext|>")


def test_a_busy_hub_is_asked_again_when_it_says(hub, monkeypatch):
    monkeypatch.setattr(asking, "_PAUSES", (20, 20))
    hub.troubles["tokenizer_config.json"], started = iter([429, 503]), time.monotonic()
    assert ends() == ((3,), "<stop>") and time.monotonic() - started < 20


def test_a_config_that_was_never_fetched_is_not_taken_to_be_absent(hub, disconnect):
    find_model(MODEL, "tokenizer.json", Path())
    disconnect()
    with pytest.raises(riffle.RefusedError, match=r"tokenizer_config\.json.*models pull.*--eos"):
        ends()


def test_after_a_pull_the_tokens_around_a_text_need_no_connection(hub, disconnect):
    hub.files["tokenizer_config.json"].write_text('{"bos_token": "<start>", "add_bos_token": true}')
    pull.pull(profile="lite", tokenizer=MODEL)
    disconnect()
    assert ends() == ((3,), "<|endoftext|>")


def test_pull_pins_no_older_copy_as_the_latest(hub, monkeypatch):
    ends()
    hub.latest, hub.troubles["tokenizer.json"] = NEW, itertools.repeat(503)
    with pytest.raises(riffle.RefusedError, match="status 503"):
        pull.pull(profile="lite", tokenizer=MODEL)
    set_offline(True, monkeypatch)
    with pytest.raises(riffle.RefusedError, match="offline mode"):
        pull.pull(profile="lite", tokenizer=MODEL, update=True)
    assert pull.pull(profile="lite", tokenizer=MODEL)["models"][0]["revision"] == OLD


def test_a_dataset_takes_its_last_commit_only_without_a_connection(hub, disconnect, tmp_path):
    from riffle.dataset.sources.hub import HubDataset, _resolve

    def commit():
        return _resolve(HubDataset("some/rows", None, {}, False), "main", tmp_path)[0]

    assert commit() == OLD
    hub.troubles["main"] = itertools.repeat(503)
    with pytest.raises(riffle.RefusedError, match=f"status 503.*revision='{OLD}'"):
        commit()
    disconnect()
    with pytest.warns(riffle.CacheWarning, match=OLD):
        assert commit() == OLD


def test_a_password_in_the_address_of_the_hub_is_in_no_message(hub, monkeypatch):
    point_at(hub.address.replace("//", "//me:made-up@"), monkeypatch)
    hub.troubles["weights"] = itertools.repeat(418)
    for is_offline in (False, True):
        set_offline(is_offline, monkeypatch)
        with pytest.raises(riffle.RefusedError, match="weights could not be fetched") as refusal:
            weights()
        assert "made-up" not in str(refusal.value)


@pytest.mark.parametrize("filled_by", ["hf download", "an older hf download", "transformers"])
def test_a_classifier_that_transformers_loads_from_the_cache_loads(hub, disconnect, tmp_path, monkeypatch, filled_by):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # It keeps the first address it saw.
    shutil.rmtree(folder := tmp_path / "model")
    config = transformers.BertConfig(
        vocab_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    transformers.BertForSequenceClassification(config).save_pretrained(folder, max_shard_size="20kB")
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    (folder / ".gitattributes").write_text("*.safetensors filter=lfs")
    hub.repositories[MODEL] = {path.name: path for path in folder.iterdir()}
    if filled_by == "transformers":
        transformers.AutoTokenizer.from_pretrained(MODEL, cache_dir=hub.cache)
        transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, cache_dir=hub.cache)
    else:
        huggingface_hub.snapshot_download(MODEL)
    if filled_by == "an older hf download":
        shutil.rmtree(hub.cache / "models--some--model/trees", ignore_errors=True)
        shutil.copytree(hub.cache, tmp_path / "copy", symlinks=True)  # The client remembers a listing by its path.
        constants.HF_HUB_CACHE = str(tmp_path / "copy")
    disconnect()
    paths = fetch_checkpoint(open_model(MODEL, Path()))
    assert [path.name for path in paths.weights] == sorted(path.name for path in folder.glob("*-of-*"))
    assert Tokenizer.from_file(str(tokenizer_file(paths).path)).encode("One one").ids == [1, 5, 6, 2]


def test_the_weights_that_a_config_names_are_those_that_count(hub, tmp_path):
    write_bytes(tmp_path / "model/config.json", b'{"transformers_weights": "tuned.safetensors"}')
    _, tuned = (write_bytes(tmp_path / f"model/{name}.safetensors", b"") for name in ("model", "tuned"))
    assert fetch_checkpoint(open_model("model", tmp_path)).weights == [tuned]
