"""Megatron's prefixes: few at any size, and none smaller than its folder forces it to be."""

import errno
import os
import random
import resource
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
from helpers import read_rows, snapshot, write_jsonl
from token_files import WORDS, expected, megatron, read_with_megatron, token_files, write_texts, write_tokenizer

import riffle
from riffle.cli.main import main
from riffle.engine.executors.local import LocalExecutor
from riffle.engine.records import SPILLS
from riffle.steps.tokenize import join, layout

pytestmark = [pytest.mark.xdist_group("tokenize"), pytest.mark.usefixtures("in_this_process")]


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("words") / "tokenizer.json")


@pytest.fixture
def crowded(monkeypatch):
    """Parts stop growing at 2 kB, and there is room for 4 prefixes."""
    for name, value in {
        "SMALLEST_PART_BYTES": 2000,
        "_MOST_GROWTH": 1,
        "_MOST_PREFIXES": 4,
        "FEWEST_DOCUMENTS": 8,
    }.items():
        monkeypatch.setattr(layout, name, value)
    monkeypatch.setattr(join, "_COPY_BYTES", 30)


def make_texts(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS[1:], k=rng.randint(1, 20))) for _ in range(count)]


@pytest.fixture
def source(tmp_path):
    texts = make_texts(500)
    for name, own in {"a/0": texts[:300], "a/1": texts[300:400], "b/0": texts[400:497], "c/0": texts[497:]}.items():
        write_texts(tmp_path / f"in/{name}.jsonl", own)
    return tmp_path / "in"


def ids_of(words, folder):
    return expected(words, [row["text"] for row in read_rows(folder)])


def count_records(output, phase):
    return len(list((output / ".riffle/records" / phase).glob("*.json")))


def test_prefixes_are_few_and_large_enough_at_any_size():
    for size, prefixes in ((10**6, 1), (10**9, 30), (10**13, 18), (10**14, 23)):
        assert len(list(layout.prefixes_of(layout.lay_out_evenly([size]), size // 4000))) == prefixes
    rng = random.Random(0)
    for _ in range(300):
        folders = [
            [int(2 ** rng.uniform(10, 33)) for _ in range(rng.randint(1, 200))] for _ in range(rng.randint(1, 5))
        ]
        total, prefixes = sum(map(sum, folders)), 0
        for sizes in folders:
            documents = [int(2 ** rng.uniform(0, rng.choice([4, 12]))) for _ in sizes]
            groups = [documents[group] for group in layout.prefix_groups(sizes, documents, total)]
            assert [count for group in groups for count in group] == documents
            assert len(groups) == 1 or min(map(sum, groups)) >= 1024
            prefixes += len(groups)
        assert prefixes <= 32 + len(folders)


@pytest.mark.parametrize("documents", [[2**29] * 9, [2**30, 2**30 - 5, 9]])
def test_no_prefix_has_more_documents_than_megatron_can_number(documents):
    counts = [sum(documents[group]) for group in layout.prefix_groups([1] * len(documents), documents, 9)]
    assert 1024 <= min(counts) <= max(counts) < 2**31


def test_joining_keeps_the_documents_and_their_order_for_any_workers(
    source, words, crowded, monkeypatch, tmp_path, out
):
    forecast = riffle.tokenize(source, out, tokenizer=words, dry_run=True).forecast
    summary = riffle.tokenize(source, out, tokenizer=words)
    assert read_with_megatron(out) == ids_of(words, source)
    names = [path.relative_to(out).as_posix()[:13] for path in sorted(out.rglob("*.bin"))]
    assert names == ["a/part-000000", "a/part-000001", "b/part-000000", "c/part-000000"]
    assert count_records(out, "tokenize") > 15 and not (out / SPILLS).exists()
    assert (summary.rows_out, summary.files_out, list(summary.small_prefixes.values())) == (500, 9, [3])
    assert (forecast["units"], forecast["files"]) == (summary.units_run, 9)
    assert forecast["spill_bytes"] == pytest.approx(forecast["bytes"], rel=0.05)
    assert riffle.status(out).complete and riffle.verify(out).ok
    assert riffle.tokenize(source, out, tokenizer=words).units_run == 0

    monkeypatch.setattr("riffle.engine.launch.LocalExecutor", LocalExecutor)
    riffle.tokenize(source, tmp_path / "other", tokenizer=words, workers=2, memory="1MB", scratch=tmp_path / "scratch")
    assert token_files(tmp_path / "other") == token_files(out) and not os.listdir(tmp_path / "scratch")

    tokens, rows = riffle.load(out), {str(path): riffle.load(path) for path in source.rglob("*.jsonl")}
    origins = [tokens.origin(number)[0] for number in range(len(tokens))]
    assert [rows[own["shard"]][own["shard_row"]] for own in origins] == read_rows(source)


def test_a_part_that_stands_alone_is_linked_and_has_the_bytes_of_a_copy(
    source, words, crowded, monkeypatch, tmp_path, out
):
    def on_another_disk(origin, target, link=os.link):
        if SPILLS in str(origin) and SPILLS not in str(target):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        link(origin, target)

    monkeypatch.setattr(layout, "_MOST_PREFIXES", 32)
    monkeypatch.setattr(layout, "FEWEST_DOCUMENTS", 1)
    with monkeypatch.context() as patch:
        patch.setattr(join._Join, "_copy", None)
        assert riffle.tokenize(source, out, tokenizer=words, dry_run=True).forecast["spill_bytes"] == 0
        riffle.tokenize(source, out, tokenizer=words)
    assert len(list(out.rglob("*.bin"))) == count_records(out, "tokenize") > 15
    monkeypatch.setattr(os, "link", on_another_disk)
    riffle.tokenize(source, tmp_path / "copied", tokenizer=words)
    assert token_files(tmp_path / "copied") == token_files(out)


def test_an_update_or_a_lost_file_redoes_only_the_prefixes_that_it_touches(source, words, crowded, tmp_path, out):
    def tokenize(output=out, **options):
        return riffle.tokenize(source, output, tokenizer=words, on_error="skip", **options)

    def times():
        return {path.relative_to(out).as_posix()[:13]: path.stat().st_mtime_ns for path in out.rglob("*.bin")}

    write_jsonl(source / "a/1-bad.jsonl", [{"text": None}])
    first, before = tokenize(), times()
    write_texts(source / "a/2.jsonl", make_texts(30, seed=1))
    assert tokenize(update=True).units_run < first.units_run / 2
    assert [name for name, time in times().items() if time != before[name]] == ["a/part-000001"]
    tokenize(tmp_path / "fresh")
    assert token_files(out) == token_files(tmp_path / "fresh")

    next(out.glob("a/part-000001-*.idx")).write_bytes(b"")
    assert not riffle.verify(out).ok
    preview = tokenize(dry_run=True)
    assert preview.next_phase == "tokenize"
    assert 2 < tokenize().units_run == preview.units_to_run + 1 < first.units_run / 2
    assert token_files(out) == token_files(tmp_path / "fresh") and riffle.verify(out).ok

    shutil.rmtree(source / "a")
    tokenize(update=True)
    assert read_with_megatron(out) == ids_of(words, source) and riffle.verify(out).ok


@pytest.mark.parametrize("folder", ["a", "c"], ids=["copied", "linked"])
@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_a_damaged_spill_is_made_again(source, words, crowded, monkeypatch, out, folder, suffix):
    def damage_first(self, workspace, call=join._Join.__call__):
        monkeypatch.setattr(join._Join, "__call__", call)
        path = next((out / SPILLS).rglob(f"{folder}/part-000000-*{suffix}"))
        data = bytearray(path.read_bytes())
        data[34] ^= 1
        path.write_bytes(data)
        return call(self, workspace)

    monkeypatch.setattr(join._Join, "__call__", damage_first)
    riffle.tokenize(source, out, tokenizer=words)
    assert read_with_megatron(out) == ids_of(words, source)


@pytest.mark.parametrize("is_update", [False, True])
def test_a_kill_at_any_link_resumes(words, crowded, monkeypatch, tmp_path, is_update):
    """Every file and record gets its name by a link. What a kill would leave is copied before each."""
    source, out, states = tmp_path / "in", tmp_path / "out", []
    monkeypatch.setattr(layout, "_MOST_PREFIXES", 1)
    write_texts(source / "a/0.jsonl", make_texts(45))
    write_texts(source / "b/0.jsonl", make_texts(3))
    if is_update:
        riffle.tokenize(source, out, tokenizer=words)
        write_texts(source / "a/1.jsonl", make_texts(20, seed=1))

    def copy_first(origin, target, link=os.link):
        if out.exists():
            states.append(shutil.copytree(out, tmp_path / f"killed-{len(states)}"))
        link(origin, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "link", copy_first)
        riffle.tokenize(source, out, tokenizer=words, update=True)
    assert len(states) > 8
    for state in states:
        riffle.tokenize(source, state, tokenizer=words, update=True)
        assert token_files(state) == token_files(out)


def test_a_run_joins_its_shards_and_its_holdout(source, words, crowded, out):
    options = {
        "tokenize": "megatron",
        "tokenizer": words,
        "repeat": "Unscored=1",
        "holdout": 0.4,
        "lines_per_shard": 40,
    }
    riffle.run(source, out, **options)
    for tokens, shards in (("tokens", "shuffled"), ("holdout_tokens", "_holdout")):
        assert read_with_megatron(out / tokens) == ids_of(words, out / shards)
        assert len(list((out / tokens).rglob("*.bin"))) <= 4 + 1 < count_records(out / tokens, "tokenize")


def test_a_build_joins_each_group_and_its_holdout(source, words, crowded, out):
    output = {"token_files": "megatron", "tokenizer": str(words), "apart": True, "holdout": 0.4, "lines_per_shard": 40}
    recipe = {"source": {name: {"path": str(source / name)} for name in "ab"}, "output": output}
    forecast = riffle.build(recipe, out, dry_run=True).forecast
    summary = riffle.build(recipe, out)
    for tokens, shards in (("tokens", "data"), ("holdout_tokens", "_holdout"), ("tokens/a", "data/a")):
        assert read_with_megatron(out / tokens) == ids_of(words, out / shards)
        assert len(list((out / tokens).rglob("*.bin"))) <= 4 + 2
    assert count_records(out, "tokenize") > 20
    assert summary.files_of_tokens == 2 * len(list((out / "tokens").rglob("*.bin")))
    assert forecast["files"] == pytest.approx(len(snapshot(out)), rel=0.3)

    # The shard comes back the same, so its tokens stay, though the build makes its other spills again.
    whole, parts = snapshot(out), {path: path.stat().st_mtime_ns for path in out.glob(".riffle/records/tokenize/*")}
    (out / "data/a/part-000000.jsonl").unlink()
    riffle.build(recipe, out)
    assert {path: path.stat().st_mtime_ns for path in parts} == parts
    next(out.glob("holdout_tokens/a/*.bin")).unlink()
    riffle.build(recipe, out)
    assert all(data == whole[name] for name, data in snapshot(out).items() if "part-" in name) and riffle.verify(out).ok


@pytest.fixture
def few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, limits[1]), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def blend_with_megatron(output, split):
    gpt = megatron("gpt_dataset")

    class Dataset(gpt.GPTDataset):
        def _get_num_epochs(self, tokens):
            if not tokens:
                raise TimeoutError("Megatron would add up epochs without tokens for ever")
            return super()._get_num_epochs(tokens)

    config = gpt.GPTDatasetConfig(
        random_seed=0,
        sequence_length=8,
        blend=megatron("utils").get_blend_from_list((output / "data_path.txt").read_text().split()),
        split=split,
        path_to_cache=str(output.with_name(f"{output.name}-indices")),
        tokenizer=SimpleNamespace(vocab_size=len(WORDS) + 1, eod=len(WORDS), unique_identifiers={}),
        **dict.fromkeys(["reset_position_ids", "reset_attention_mask", "eod_mask_loss"], False),
    )
    builder = megatron("blended_megatron_dataset_builder").BlendedMegatronDatasetBuilder
    with mock.patch("torch.distributed.get_rank", return_value=0):
        builder(Dataset, [200, 40, 40], lambda: True, config).build()
    # It maps the indices that it finds stored, as all ranks but the first do.
    return builder(Dataset, [200, 40, 40], lambda: True, config).build()


def test_megatron_blends_a_hundred_parts_within_1024_descriptors(words, few_descriptors, monkeypatch, tmp_path, out):
    source = write_texts(tmp_path / "a.jsonl", ["a"] * 104 * 1100)
    monkeypatch.setattr(layout, "SMALLEST_PART_BYTES", source.stat().st_size // 104)
    monkeypatch.setattr(layout, "_MOST_GROWTH", 1)
    riffle.tokenize(source, out, tokenizer=words)
    assert count_records(out, "tokenize") >= 100
    for dataset in blend_with_megatron(out, "969,30,1"):
        samples = [dataset[number] for number in range(len(dataset))]
        assert {int(own["dataset_id"]) for own in samples} == set(range(len(list(out.glob("*.bin")))))
        assert {token for own in samples for token in own["tokens"].tolist()} == {*expected(words, ["a"])[0]}


def test_parts_with_few_documents_are_joined_and_a_tiny_folder_is_named(words, monkeypatch, capfd, tmp_path, out):
    source = tmp_path / "in"
    write_texts(source / "books/a.jsonl", make_texts(2400))
    monkeypatch.setattr(layout, "SMALLEST_PART_BYTES", 20_000)
    assert riffle.tokenize(source, out, tokenizer=words).small_prefixes == {}
    assert len(list(out.rglob("*.bin"))) == 2 < count_records(out, "tokenize")
    assert all(blend_with_megatron(out, "969,30,1"))

    write_texts(source / "notes/a.jsonl", make_texts(3))
    write_texts(source / "poems/a.jsonl", make_texts(500))
    assert not main(["tokenize", str(source), str(tmp_path / "tiny"), "--tokenizer", str(words)])
    printed = " ".join(capfd.readouterr().out.split())
    assert "notes/part-000000" in printed and "has only 3 documents" in printed and "--split 100,0,0" in printed
    assert "not the only small prefix" in printed
    with pytest.raises(TimeoutError):
        blend_with_megatron(tmp_path / "tiny", "969,30,1")
    assert blend_with_megatron(tmp_path / "tiny", "100,0,0")[0]
