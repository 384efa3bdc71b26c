"""The main job and the command line, as a user meets them."""

import inspect
import json
import os
import pty
import subprocess
import sys
import threading

import pytest
from helpers import RIFFLE, ROOT, cli, hub_tokenizer, multiset, read_rows, snapshot, write_bytes, write_jsonl

import riffle
from riffle.cli.parser import build_parser
from riffle.engine.options import Running
from riffle.formats.files.options import ReadingKeywords


def test_rows_in_equal_rows_out_on_the_real_web_folder(shared, out):
    summary = json.loads(cli("run", shared / "web", out, "--json").stdout)
    source, shards = read_rows(shared / "web"), read_rows(out / "shuffled")
    assert multiset(shards) == multiset(source)
    for counts in (summary, *summary["stages"].values()):
        assert counts["rows_in"] == counts["rows_out"] == len(source)
        assert (
            counts["rows_repeated"] == counts["rows_rejected"] == counts["rows_dropped"] == counts["rows_held_out"] == 0
        )
    for category, rows in summary["categories"].items():
        assert [row["quality_category"] for row in read_rows(out / "shuffled" / category)] == [category] * rows


def test_every_file_has_the_same_bytes_for_any_workers_and_memory(shared, tmp_path):
    riffle.run(shared / "web", tmp_path / "a", workers=1)
    riffle.run(shared / "web", tmp_path / "b", workers=3, memory="2MB")
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")


def test_a_program_with_threads_gets_the_same_bytes_from_new_interpreters(corpus, tmp_path):
    riffle.run(corpus, tmp_path / "forked")
    thread = threading.Thread(target=riffle.run, args=(corpus, tmp_path / "spawned"))
    thread.start()
    thread.join()
    assert snapshot(tmp_path / "spawned") == snapshot(tmp_path / "forked")


def test_the_table_shows_each_category_and_empty_ones_get_no_folder(tmp_path, out):
    printed = cli("run", write_jsonl(tmp_path / "a.jsonl", [{"text": ""}] * 1200), out).stdout
    table = {line.split()[0]: line.split()[1:] for line in printed.splitlines()[3:9]}
    assert table["High"] == ["0", "0.0%"]
    assert table["Low"][:3] + table["Low"][-1:] == ["1,200", "100.0%", "1", str(out / "shuffled/Low")]
    assert os.listdir(out / "shuffled") == ["Low"]


def test_an_input_of_no_rows_finishes(tmp_path, out):
    assert riffle.run(write_jsonl(tmp_path / "a.jsonl", []), out).rows_out == 0


def test_a_stray_data_file_in_the_output_is_not_taken_for_a_result(corpus, out):
    riffle.run(corpus, out)
    write_jsonl(out / "quality/Low/mine.jsonl", [{"text": "stray"}])
    with pytest.raises(riffle.RiffleError, match="shuffle was given 300 rows, but read 301"):
        riffle.run(corpus, out)


def test_the_example_fills_every_category(out):
    assert all(riffle.run(ROOT / "examples/input", out).categories.values())


def test_a_terminal_gets_a_bar_and_a_pipe_does_not(corpus, tmp_path):
    assert cli("annotate", corpus, tmp_path / "piped").stderr == ""
    ours, theirs = pty.openpty()
    subprocess.run([*RIFFLE, "annotate", corpus, tmp_path / "shown"], stderr=theirs, env=os.environ | {"TERM": "xterm"})
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert "annotate" in shown and "%|" in shown and "left" in shown


def test_errors_are_json_when_asked_and_tracebacks_need_debug(tmp_path, out):
    source = write_bytes(tmp_path / "\x1b[31mred.jsonl", b"nope")
    failed = cli("shuffle", source, out, "--json", status=1)
    assert "line 1" in json.loads(failed.stdout)["error"]
    assert "\x1b" not in failed.stderr and r"\x1b[31mred.jsonl" in failed.stderr
    assert "Traceback" in cli("shuffle", source, out, "--debug", status=1).stderr
    assert "--sed" in cli("shuffle", source, out, "--sed", 1, status=2).stderr


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "riffle", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "riffle.cli.main" in imported and not imported & {"numpy", "pyarrow", "numba", "tokenizers"}


def test_kernels_are_compiled_once(corpus, tmp_path):
    env = os.environ | {"RIFFLE_CACHE": str(tmp_path / "cache")}

    def shuffle(name):
        cli("shuffle", corpus, tmp_path / name, env=env)
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").glob("kernels/*/*")}

    compiled = shuffle("first")
    assert compiled and shuffle("second") == compiled
    assert snapshot(tmp_path / "second") == snapshot(tmp_path / "first")


def test_each_command_takes_the_options_of_its_function():
    for name, parser in build_parser()._subparsers._group_actions[0].choices.items():
        if name in ("cache", "models", "inspect"):
            continue
        flags = {action.dest for action in parser._actions} - {"help", "json", "as_csv", "debug"}
        parameters = set(inspect.signature(getattr(riffle, name)).parameters)
        parameters |= set(Running.__annotations__) if "running" in parameters else set()
        parameters |= set(ReadingKeywords.__annotations__) if parameters & {"reads", "reading"} else set()
        assert flags == parameters - {"progress", "running", "reads", "reading"}


def test_the_whole_output_of_a_run_is_refused_as_input_since_it_holds_each_row_three_times(corpus, out, tmp_path):
    riffle.run(corpus, out)
    for stage in (riffle.run, riffle.shuffle, riffle.dedup, riffle.calibrate):
        with pytest.raises(riffle.RefusedError, match="once in each of annotated, quality, shuffled"):
            stage(out, tmp_path / "again")
    assert riffle.shuffle(out, tmp_path / "again", include="shuffled").rows_out == 300


def test_a_rerun_leaves_what_other_commands_made_in_its_output(corpus, out):
    riffle.run(corpus, out)
    riffle.dedup(corpus, out / "deduped")
    riffle.tokenize(out / "shuffled", out / "tokens", tokenizer=hub_tokenizer("openai-community/gpt2"))
    before = {name: snapshot(out / name) for name in ("deduped", "tokens")}
    for options in ({}, {"seed": 1, "update": True}):
        riffle.run(corpus, out, **options)
        assert {name: snapshot(out / name) for name in before} == before

    riffle.shuffle(out / "quality", out / "shuffled/blend", repeat="Low=2")
    with pytest.raises(riffle.RefusedError, match="blend was made by another command"):
        riffle.run(corpus, out, update=True)
    assert riffle.verify(out / "shuffled/blend").ok


def test_a_stage_that_was_redone_by_hand_shows_and_is_replaced_only_on_request(corpus, out):
    riffle.run(corpus, out)
    whole = snapshot(out)
    riffle.bucket(out / "annotated", out / "quality", columns="text", update=True)
    status, verified = riffle.status(out), riffle.verify(out)
    assert (status.complete, verified.ok) == (False, False)
    assert (
        [error["unit"] for error in status.errors] == [one["file"] for one in verified.problems] == [f"{out}/quality"]
    )
    with pytest.raises(riffle.RefusedError, match="quality was made with other settings"):
        riffle.run(corpus, out)
    riffle.run(corpus, out, update=True)
    assert snapshot(out) == whole and riffle.status(out).complete


def test_edited_thresholds_are_kept_until_an_update(corpus, out):
    cuts = out / "thresholds.json"
    riffle.run(corpus, out, calibrate=True)
    riffle.run(corpus, out, thresholds=cuts, update=True)
    riffle.run(corpus, out, calibrate=True, update=True)
    found = cuts.read_text()
    cuts.write_text(found + " ")
    with pytest.raises(riffle.RefusedError, match="was edited"):
        riffle.run(corpus, out, calibrate=True)
    riffle.run(corpus, out, calibrate=True, update=True)
    assert cuts.read_text() == found


def test_a_text_three_levels_deep_is_found_after_flattening(tmp_path, out):
    texts = [f"page {number}" for number in range(40)]
    source = write_jsonl(tmp_path / "a.jsonl", [{"doc": {"p": {"body": text}}} for text in texts])
    tokenizer, field = hub_tokenizer("openai-community/gpt2"), {"text_field": "doc.p.body"}
    summary = riffle.run(source, out, flatten=True, holdout=0.2, tokenize="datatrove", tokenizer=tokenizer, **field)
    rows = read_rows(out / "shuffled") + read_rows(out / "_holdout")
    assert sorted(row["doc.p"]["body"] for row in rows) == sorted(texts)
    assert len(riffle.load(out / "tokens")) == summary.rows_out < 40 and not summary.report["warnings"]
    assert riffle.dedup(out / "annotated", tmp_path / "deduped", **field).rows_out == 40
