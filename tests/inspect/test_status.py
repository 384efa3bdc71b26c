"""`status`, `verify`, `--scratch`, the dry run's forecast, and a full disk."""

import json
import os
import random
import shutil
import subprocess
from collections import Counter

import pytest
from clusters import island
from helpers import RIFFLE, cli, data_files, make_rows, snapshot, wait_until, write_bytes, write_jsonl

import riffle


def test_status_follows_a_run_from_start_to_end(job, out):
    assert "does not exist" in cli("status", out, status=2).stderr
    job.hold()
    process = subprocess.Popen(job.command(out), stdout=subprocess.DEVNULL)
    job.wait_for_workers(1)
    wait_until(lambda: riffle.status(out).units_running)
    phases = [[phase[key] for key in ("phase", "done", "running", "missing")] for phase in riffle.status(out).phases]
    assert phases == [["count", 8, 0, 0], ["annotate", 0, 1, 7]]
    assert "A run is at work" in cli("status", out, status=1).stdout
    job.release()
    assert process.wait() == 0
    assert "is complete" in cli("status", out).stdout and riffle.status(out).units_done == job.units

    data_files(out / "shuffled")[0].unlink()
    assert json.loads(cli("status", out, "--json", status=1).stdout)["units_missing"] == 1
    subprocess.run(job.command(out), check=True, stdout=subprocess.DEVNULL)
    shutil.rmtree(next((out / "shuffled").iterdir()))
    assert not riffle.status(out).complete and not riffle.verify(out).ok


def test_status_shows_each_failed_unit_with_its_error(corpus, out):
    write_bytes(corpus / "z.jsonl", b"nope")
    cli("shuffle", corpus, out, status=1)
    state = riffle.status(out)
    assert [(phase["done"], phase["failed"], phase["missing"]) for phase in state.phases][:2] == [
        (3, 1, 0),
        (0, 0, None),
    ]
    assert "z.jsonl, line 1" in state.errors[0]["error"]


def flip(path):
    before, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_verify_names_each_damaged_file_and_the_next_run_redoes_just_those(corpus, out):
    riffle.run(corpus, out, lines_per_shard=40)
    before = snapshot(out)
    assert "each is as riffle wrote it" in cli("verify", out).stdout
    missing, cut, changed = (
        data_files(out / "annotated")[0],
        data_files(out / "quality")[0],
        data_files(out / "shuffled")[-1],
    )
    missing.unlink()
    os.truncate(cut, 10)
    flip(changed)
    sound = {path: path.stat().st_ino for path in set(data_files(out)) - {cut, changed}}
    for _ in range(2):
        printed = cli("verify", out, status=1).stdout.splitlines()
        assert printed[:4] == [f"{missing}: missing", f"{cut}: cut", f"{changed}: changed", ""]
    assert riffle.status(out).units_missing >= 3
    with pytest.raises(riffle.RefusedError, match="unfinished"):
        riffle.count(out / "shuffled")
    stages = riffle.run(corpus, out, lines_per_shard=40).stages
    assert [stage.units_run for stage in stages.values()] == [1, 1, 2]
    assert snapshot(out) == before and riffle.verify(out).ok
    assert all(path.stat().st_ino == inode for path, inode in sound.items())


def test_a_flagged_file_does_not_outlive_an_update(corpus, out, tmp_path):
    riffle.shuffle(corpus, out, lines_per_shard=100)
    flip(out / "part-000002.jsonl")
    assert not riffle.verify(out).ok
    riffle.shuffle(corpus, out, update=True)
    assert list(snapshot(out)) == ["part-000000.jsonl"]
    (out / "part-000009.jsonl").touch()
    assert riffle.verify(out).problems == [{"file": str(out / "part-000009.jsonl"), "problem": "not riffle's"}]


def test_spills_go_to_scratch_may_move_and_are_removed(corpus, out, tmp_path):
    (tmp_path / "first/theirs").mkdir(parents=True)
    for scratch in ("first", "second"):
        assert riffle.shuffle(
            corpus, out, scratch=tmp_path / scratch, _later=("shuffle: gather",), _tally=Counter()
        ).paused
        assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("riffle-spills-*/*.runs")] == [scratch]
    shutil.rmtree(tmp_path / "second")
    riffle.shuffle(corpus, out, scratch=tmp_path / "second")
    riffle.shuffle(corpus, tmp_path / "plain")
    assert snapshot(out) == snapshot(tmp_path / "plain") and not list(tmp_path.rglob("*spills*"))
    assert (tmp_path / "first/theirs").exists()


def test_a_dry_run_foretells_files_and_space(shared, out):
    source = shared / "web"
    forecast = riffle.shuffle(source, out, lines_per_shard=500, dry_run=True).forecast
    assert "of temporary files" in cli("run", source, out, "--dry-run").stdout and not out.exists()
    done = riffle.shuffle(source, out, lines_per_shard=500)
    for guess, fact in [("files", "files_out"), ("bytes", "bytes_out"), ("units", "units_run")]:
        assert forecast[guess] == pytest.approx(done[fact], rel=0.25)


def test_a_full_disk_is_a_clear_error_and_the_rerun_continues(tmp_path):
    for index in range(6):
        write_jsonl(tmp_path / f"in/{index}.jsonl", make_rows(500, random.Random(index)))
    riffle.run(tmp_path / "in", tmp_path / "roomy")
    needed = sum(map(len, snapshot(tmp_path / "roomy").values()))
    (tmp_path / "disk").mkdir()
    with island("mount") as place:
        place.run("mount", "-t", "tmpfs", "-o", "size=4k", "none", tmp_path / "disk")
        command = *RIFFLE, "run", tmp_path / "in", tmp_path / "disk/out", "--json"
        for size in (4096, needed // 10, needed):
            place.run("mount", "-o", f"remount,size={size}", tmp_path / "disk")
            assert "disk is full" in place.run(*command, status=1).stderr
        place.run("mount", "-o", f"remount,size={5 * needed}", tmp_path / "disk")
        assert json.loads(place.run(*command).stdout)["units_reused"] >= 6
        place.run("cp", "-r", tmp_path / "disk/out", tmp_path / "copy")
    assert snapshot(tmp_path / "copy") == snapshot(tmp_path / "roomy")


def test_many_files_are_looked_at_and_compared_by_the_workers(tmp_path, out, monkeypatch):
    for index in range(300):
        write_jsonl(tmp_path / f"in/{index}.jsonl", [{"text": str(index)}])
    assert riffle.annotate(tmp_path / "in", out).rows_out == 300
    for path in (tmp_path / "in").iterdir():
        os.utime(path, (1, 1))
    opened, real_open = [], open
    monkeypatch.setattr("builtins.open", lambda path, *a, **k: (opened.append(str(path)), real_open(path, *a, **k))[1])
    assert riffle.annotate(tmp_path / "in", out).units_run == 0
    assert opened and not [path for path in opened if path.endswith(".jsonl")]


def test_a_folder_of_categories_is_not_complete_before_their_run_is(corpus, out):
    riffle.run(corpus, out)
    assert riffle.status(out / "shuffled").complete
    category = next((out / "shuffled").iterdir())
    shutil.move(category, out.parent / "aside")
    assert not riffle.status(out / "shuffled").complete
    (out / ".riffle/manifest.json").unlink()  # As when the run is killed between two categories.
    assert not riffle.status(out / "shuffled").complete and riffle.status(out / "annotated").complete
