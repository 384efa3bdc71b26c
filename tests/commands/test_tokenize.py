"""Token files, as Megatron's and datatrove's own code reads them."""

import json
import math
import pickle
import random
import re
import runpy
import shlex
import shutil
import sys

import numpy as np
import pytest
from helpers import (
    EXAMPLE_TEXTS,
    ROOT,
    hub_tokenizer,
    make_rows,
    read_rows,
    snapshot,
    write_bytes,
    write_jsonl,
    write_parquet,
)
from token_files import WORDS, expected, megatron, read_with_megatron, token_files, write_texts, write_tokenizer
from tokenizers import Tokenizer, models, processors

import riffle
from riffle.cli.party import main as party
from riffle.commands.tokenize import tokenize
from riffle.engine import job
from riffle.formats.tokens import write as token_write
from riffle.steps.tokenize import layout, settings
from riffle.storage.atomic import PendingFile

# One worker imports torch and Megatron for all of them.
pytestmark = pytest.mark.xdist_group("tokenize")

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MULTILINGUAL = "google-bert/bert-base-multilingual-cased"
ODD_TEXTS = ["", " ", "  1\n\n2 ½ 2024", "a\x04b", "in <|endoftext|> it [SEP]", "Привет 你好 한국어 नमस्ते 👩\u200d🔬"]
FORMATS = ["megatron", "datatrove"]


def read_with_datatrove(folder):
    """The ids come from its dataset, and the ends of documents from its merger."""
    reader = pytest.importorskip("datatrove.utils.dataset")
    from datatrove.pipeline.tokens.merger import load_doc_ends

    width = int(next(folder.rglob("*.ds.metadata")).read_text().splitlines()[0].rpartition("|")[2])
    documents = []
    for file in reader.DatatroveFolderDataset(str(folder), 0, "**/*.ds", token_size=width).files:
        ids = reader.DatatroveFileDataset(str(folder / file.file_path), len(file) - 1, width)[0]["input_ids"].tolist()
        ends = load_doc_ends((folder / f"{file.file_path}.index").open("rb")).tolist()
        assert ends[-1] == len(ids)
        documents += [ids[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return documents


READERS = {"megatron": read_with_megatron, "datatrove": read_with_datatrove}


def settle_tokenizer(name):
    return settings.settle_tokenizer(name, "megatron", True, None, "text")


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """A tokenizer that loads at once."""
    return write_tokenizer(tmp_path_factory.mktemp("words") / "tokenizer.json")


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(layout, "SMALLEST_PART_BYTES", 16_000)
    monkeypatch.setattr(layout, "FEWEST_DOCUMENTS", 1)


@pytest.mark.parametrize(
    ("name", "chosen", "eos", "width"),
    [(GPT2, None, "<|endoftext|>", 2), (SMOL, None, "<|endoftext|>", 2), (MULTILINGUAL, "[SEP]", "[SEP]", 4)],
)
def test_both_oracles_return_the_ids_of_tokenizers_and_one_end_of_text(tmp_path, name, chosen, eos, width):
    texts = ODD_TEXTS + EXAMPLE_TEXTS
    ids, source = expected(hub_tokenizer(name), texts, eos), write_texts(tmp_path / "a.jsonl", texts)
    assert (max(map(max, ids)) > 65_535) == (width == 4)
    for format, read in READERS.items():
        summary = tokenize(source, tmp_path / format, tokenizer=name, format=format, eos=chosen)
        assert read(tmp_path / format) == ids
        assert [row["input_ids"] for row in riffle.load(tmp_path / format)] == ids
        assert (summary.rows_in, summary.rows_out, summary.tokens) == (len(ids), len(ids), sum(map(len, ids)))
        assert (summary.format, summary.token_bytes, summary.eos, summary.tokenizer) == (format, width, eos, name)


def test_real_pages_in_parquet_and_gzip_keep_their_ids_and_order(shared, tmp_path, out):
    for name in ("fineweb/test1.parquet", "fineweb/test_01.parquet", "dolma/000.json.gz"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(shared / "web" / name, tmp_path / "in" / name)
    ids = expected(hub_tokenizer(SMOL), [row["text"] for row in read_rows(tmp_path / "in")], "<|endoftext|>")
    tokenize(tmp_path / "in", out, tokenizer=SMOL, eos="<|endoftext|>")
    assert read_with_megatron(out) == ids


def test_the_files_have_the_bytes_that_datatrove_writes(tmp_path, out):
    from datatrove_files import TEXTS, write_with_datatrove

    theirs, name, _ = write_with_datatrove(tmp_path / "theirs")
    tokenize(write_texts(tmp_path / "a.jsonl", TEXTS), out, tokenizer=name, format="datatrove")
    assert list(snapshot(out).values()) == [path.read_bytes() for path in sorted(theirs.parent.glob("*.ds*"))]


@pytest.mark.parametrize(("width", "dtype"), [(2, np.uint16), (4, np.int32)])
def test_a_long_index_has_the_bytes_that_megatron_writes(tmp_path, monkeypatch, width, dtype):
    monkeypatch.setattr(token_write, "_ENTRIES_AT_ONCE", 4)
    documents = [np.arange(60_000, 60_001 + n % 5) for n in range(12)]
    builder = megatron().IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype)
    writer = token_write.MegatronWriter(lambda name: PendingFile(tmp_path / name), "ours", width)
    for ids in documents:
        builder.add_document(ids, [len(ids)])
        writer.write(ids, np.array([len(ids)]))
    builder.finalize(str(tmp_path / "theirs.idx"))
    for file in writer.finish():
        file.replace()
    files = snapshot(tmp_path)
    assert list(files) == [f"{writer.prefix}.bin", f"{writer.prefix}.idx", "theirs.bin", "theirs.idx"]
    assert tuple(files.values())[:2] == (files["theirs.bin"], files["theirs.idx"])


@pytest.mark.parametrize(("size", "width"), [(65_536, 2), (65_537, 4)])
def test_the_width_fits_the_largest_id(tmp_path, size, width):
    settled = settle_tokenizer(write_tokenizer(tmp_path / "t.json", size=size))
    assert (settled.eos_id, settled.width) == (size - 1, width)


@pytest.fixture
def shards(tmp_path):
    """Files to cut and files to join, some of which differ only in their suffix. Gives the texts by folder."""
    rows, folder = make_rows(400, random.Random(0)), tmp_path / "in"
    write_jsonl(folder / "High/part-000000.jsonl", rows[:200])
    write_jsonl(folder / "High/part-000000.jsonl.gz", rows[200:250])
    write_parquet(folder / "High/part-000001.parquet", {"text": [r["text"] for r in rows[250:350]]}, row_group_size=10)
    for number, row in enumerate(rows[350:]):
        write_jsonl(folder / f"Low/deep/{number:02}.jsonl", [row])
    return folder, [row["text"] for row in rows]


@pytest.mark.parametrize("format", FORMATS)
def test_parts_keep_subfolders_and_shard_order_for_any_workers(shards, words, small_parts, tmp_path, out, format):
    source, texts = shards
    summary, ids = tokenize(source, out, tokenizer=words, format=format, workers=1), expected(words, texts)
    assert READERS[format](out) == ids
    assert summary.tokens_per_subdir == {"High": sum(map(len, ids[:350])), "Low": sum(map(len, ids[350:]))}
    suffix = ".bin" if format == "megatron" else ".ds"
    assert len(list(out.glob(f"High/part-*{suffix}"))) > 3
    assert 1 <= len(list(out.glob(f"Low/deep/part-*{suffix}"))) <= 2
    tokenize(source, tmp_path / "other", tokenizer=words, format=format, workers=3, memory="1MB")
    assert token_files(tmp_path / "other") == token_files(out)


def test_a_rerun_restores_what_is_lost_and_an_update_equals_a_fresh_run(shards, words, small_parts, tmp_path, out):
    source, _ = shards
    tokenize(source, out, tokenizer=words)
    whole = snapshot(out)
    next(out.glob("High/part-000001-*.idx")).unlink()
    with pytest.raises(riffle.RefusedError, match=r"part-000001-\w+\.idx is missing"):
        riffle.load(out)
    assert (tokenize(source, out, tokenizer=words).units_run, snapshot(out)) == (2, whole)

    shutil.rmtree(source / "Low")
    write_texts(source / "High/part-000002.jsonl", EXAMPLE_TEXTS)
    with pytest.raises(riffle.RefusedError, match=r"part-000002\.jsonl is new"):
        tokenize(source, out, tokenizer=words)
    assert tokenize(source, out, tokenizer=words, update=True).units_reused >= 3
    tokenize(source, tmp_path / "fresh", tokenizer=words)
    assert token_files(out) == token_files(tmp_path / "fresh")

    with pytest.raises(riffle.DataError, match="no field 'body'"):
        tokenize(source, out, tokenizer=words, text_field="body", update=True)
    assert token_files(out) == token_files(tmp_path / "fresh")
    with pytest.raises(riffle.RefusedError, match='--format was "megatron", now "datatrove"'):
        tokenize(source, out, tokenizer=words, format="datatrove")
    tokenize(source, out, tokenizer=words, format="datatrove", update=True)
    assert all(".ds" in name for name in snapshot(out))
    assert riffle.verify(out).ok


def test_a_rerun_mends_data_path_in_a_moved_output_and_quotes_spaces(corpus, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not tokenize(corpus, "out", tokenizer=words).data_path_is_quoted
    moved = (tmp_path / "out").rename(tmp_path / "Ann's tokens")
    summary = tokenize(corpus, moved, tokenizer=words)
    assert (summary.units_run, summary.data_path_is_quoted) == (1, True)
    prefixes = shlex.split((moved / summary.data_path).read_text())[1::2]
    assert prefixes == sorted(str(path.with_suffix("")) for path in moved.rglob("*.bin"))
    assert riffle.verify(moved).ok


@pytest.mark.parametrize("format", FORMATS)
def test_bad_rows_are_set_aside_and_a_part_without_rows_gets_no_files(words, tmp_path, out, format):
    source = tmp_path / "in"
    write_bytes(source / "a/bad.jsonl", b'{"text": "the"}\n{"text": \n{"text": 5}\n{"text": ""}\n')
    write_texts(source / "a/good.jsonl", ["a"])
    write_bytes(source / "b/all-bad.jsonl", b'{"text": null}\n')
    write_bytes(source / "c/empty.jsonl", b"")
    with pytest.raises(riffle.DataError, match=r"(?s)bad\.jsonl, line 2.*--on-error skip"):
        tokenize(source, out, tokenizer=words, format=format)
    summary = tokenize(source, out, tokenizer=words, format=format, on_error="skip")
    assert (summary.rows_in, summary.rows_out, summary.rows_rejected) == (6, 3, 3)
    assert READERS[format](out) == expected(words, ["the", "", "a"])
    assert [row["place"] for row in read_rows(out / "_rejected")] == ["line 2", "line 3", "line 1"]
    assert not (out / "b").exists() and not (out / "c").exists()
    with pytest.raises(riffle.RefusedError, match=r"a/bad\.jsonl has bad rows") as raised:
        tokenize(source, out, tokenizer=words, format=format)
    assert "good.jsonl" not in str(raised.value)


def test_no_rows_give_no_files_and_load_as_an_empty_dataset(words, tmp_path, out):
    summary = tokenize(write_bytes(tmp_path / "a.jsonl", b"\n"), out, tokenizer=words)
    assert (summary.tokens, summary.data_path, snapshot(out), len(riffle.load(out))) == (0, None, {}, 0)


def test_a_dry_run_writes_nothing_and_forecasts_the_files(corpus, words, out):
    forecast = tokenize(corpus, out, tokenizer=words, dry_run=True).forecast
    assert not out.exists()
    summary = tokenize(corpus, out, tokenizer=words)
    assert (forecast["units"], forecast["files"]) == (summary.units_run, summary.files_out)
    assert forecast["bytes"] == pytest.approx(summary.bytes_out, rel=0.5)


@pytest.mark.parametrize(
    ("files", "eos"),
    [
        ({}, "</s>"),
        ({"tokenizer_config.json": {"eos_token": "<a>"}, "config.json": {"eos_token_id": len(WORDS)}}, "<a>"),
        ({"tokenizer_config.json": {"eos_token": None}, "config.json": {"eos_token_id": len(WORDS) + 2}}, "<b>"),
        (
            {"config.json": {"eos_token_id": [1, 2]}, "special_tokens_map.json": {"eos_token": {"content": "<b>"}}},
            "<b>",
        ),
    ],
)
def test_the_end_of_text_comes_from_the_config_files_of_a_folder(tmp_path, files, eos):
    bare = write_tokenizer(tmp_path / "tokenizer.json", ["</s>", "<a>", "<b>"])
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert (settle_tokenizer(tmp_path).eos, settle_tokenizer(bare).eos) == (eos, "</s>")


@pytest.mark.parametrize(
    ("special", "options", "message"),
    [
        (["[SEP]"], {}, r"names no end-of-text token\. Choose one with --eos.*\[SEP\]"),
        (["</s>", "<eos>"], {}, "could end a text with </s> or <eos>"),
        (["<|endoftext|>"], {"eos": "<endoftext>"}, r"is not a token.*Did you mean '<\|endoftext\|>'"),
        (["</s>"], {"format": "npy"}, "must be megatron or datatrove"),
    ],
)
def test_what_cannot_be_settled_is_refused_before_any_work(corpus, tmp_path, out, special, options, message):
    with pytest.raises(riffle.RefusedError, match=message):
        tokenize(corpus, out, tokenizer=write_tokenizer(tmp_path / "t.json", special), **options)
    assert not out.exists()


def test_load_reads_token_files_in_place_by_any_of_their_names(corpus, words, tmp_path, out, cache, monkeypatch):
    tokenize(corpus, out, tokenizer=words)
    ids = expected(words, [row["text"] for row in read_rows(corpus / "deep")])
    copy = shutil.copytree(out / "deep", tmp_path / "copy")
    monkeypatch.chdir(out)
    prefix = f"deep/{next(out.glob('deep/*.bin')).stem}"
    for name in ("deep", prefix, f"{prefix}.bin", f"{prefix}.idx", "*/*.bin", copy):
        assert [row["input_ids"] for row in riffle.load(name)] == ids
    assert not list(cache.rglob("*.rows"))

    dataset = pickle.loads(pickle.dumps(riffle.load(out)))
    assert (len(dataset), dataset.column_names) == (300, ["input_ids"])
    assert dataset.__getitems__([299, 5, 100, 0]) == [dataset[299], {"input_ids": ids[5]}, dataset[100], dataset[0]]

    def first(row):
        return {"first": row["input_ids"][0]}

    before = riffle.load("deep")
    assert [row["first"] for row in before.map(first)] == [own[0] for own in ids]
    (out / f"{prefix}.bin").write_bytes(bytes(2 * sum(map(len, ids))))
    assert {row["first"] for row in riffle.load("deep").map(first)} == {0}
    with pytest.raises(riffle.DataError, match="has changed since it was loaded"):
        before[0]


def test_load_refuses_an_unfinished_output(corpus, words, out):
    write_bytes(corpus / "z/bad.jsonl", b"{\n")
    with pytest.raises(riffle.DataError):
        tokenize(corpus, out, tokenizer=words, format="datatrove", workers=1)
    for name in (out, out / "deep", next(out.glob("*.ds"))):
        with pytest.raises(riffle.RefusedError, match="unfinished output of `riffle tokenize`"):
            riffle.load(name)


@pytest.mark.parametrize("format", FORMATS)
def test_party_decodes_with_the_recorded_tokenizer_which_may_move(words, tmp_path, out, capfd, monkeypatch, format):
    source, text = write_texts(tmp_path / "in/High/a.jsonl", EXAMPLE_TEXTS), " ".join(EXAMPLE_TEXTS[2].split())
    monkeypatch.chdir(tmp_path)
    tokenize(source.parents[1], out, tokenizer=shutil.copy(words, "first.json"), format=format)
    moved = (tmp_path / "first.json").rename("second.json")
    assert tokenize(source.parents[1], out, tokenizer=moved, format=format).units_run == 1
    monkeypatch.chdir(out)
    assert not party(["High", "text", "-i", "2", "--json"])
    assert json.loads(capfd.readouterr().out) == f"{text} </s>"


def test_the_example_trains_a_tiny_model_without_torchrun(words, out, tmp_path, monkeypatch, capsys, cache):
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    summary = tokenize(ROOT / "examples/input", out, tokenizer=words)
    transformers.PreTrainedTokenizerFast(tokenizer_file=str(words)).save_pretrained(tmp_path / "tokenizer")
    options = [f"--tokenizer={tmp_path / 'tokenizer'}", "--steps=12", "--workers=0", "--learning-rate=0.01"]
    monkeypatch.setattr(sys, "argv", ["train_tiny.py", str(out), *options])
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples/train_tiny.py"), run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == 12
    assert losses[0] == pytest.approx(math.log(summary.vocabulary), abs=0.5)
    assert losses[-1] < losses[0] - 0.3


def test_a_document_starts_as_its_tokenizer_starts_it_unless_that_is_declined(tmp_path):
    path = write_tokenizer(tmp_path / "tokenizer.json", ["<s>", "</s>"])
    oracle, texts = Tokenizer.from_file(str(path)), ["", *EXAMPLE_TEXTS[:3], ""]
    ends = [(token, oracle.token_to_id(token)) for token in ("<s>", "</s>")]
    oracle.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=ends)
    oracle.save(str(path))
    for bos in (True, False):
        tokenize(write_texts(tmp_path / "a.jsonl", texts), tmp_path / str(bos), tokenizer=path, bos=bos)
        assert read_with_megatron(tmp_path / str(bos)) == [oracle.encode(text).ids[not bos :] for text in texts]


def test_a_spelled_token_is_plain_text_though_the_vocabulary_has_it_as_a_piece(tmp_path, out):
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), ("</s>", 0), *((letter, -5) for letter in "</s>a")], 0))
    tokenizer.add_special_tokens(["<unk>", "</s>"])
    tokenizer.save(str(tmp_path / "t.json"))
    tokenize(write_texts(tmp_path / "a.jsonl", ["a</s>a?"]), out, tokenizer=tmp_path / "t.json")
    assert list(map(tokenizer.id_to_token, *read_with_megatron(out))) == [*"a</s>a", "<unk>", "</s>"]


def test_an_added_token_has_the_id_that_the_library_gives_it(tmp_path):
    stored = json.loads((path := write_tokenizer(tmp_path / "t.json")).read_text())
    stored["added_tokens"][0]["id"] += 9
    path.write_text(json.dumps(stored))
    assert settle_tokenizer(path).eos_id == Tokenizer.from_file(str(path)).token_to_id("</s>")


def test_other_documents_get_another_prefix_and_a_copy_does_not_verify(words, tmp_path, out):
    prefixes = []
    for texts in (EXAMPLE_TEXTS[:2], EXAMPLE_TEXTS[2:4]):
        tokenize(write_texts(tmp_path / "a.jsonl", texts), out, tokenizer=words, update=True)
        prefixes += out.glob("*.bin")
    assert len(set(prefixes)) == len(prefixes) == 2
    copy = shutil.copytree(out, tmp_path / "copy")
    assert "lists the files in" in riffle.verify(copy).problems[0]["problem"]
    tokenize(tmp_path / "a.jsonl", copy, tokenizer=words)
    assert riffle.verify(copy).ok


def test_a_chat_and_a_tokenizer_that_was_replaced_after_planning_are_refused(tmp_path, out, monkeypatch):
    path, source = (
        write_tokenizer(tmp_path / "t.json"),
        write_jsonl(tmp_path / "a.jsonl", [{"text": [{"role": "user"}]}]),
    )
    with pytest.raises(riffle.DataError, match=r"holds a chat.*riffle\.sft\.chat"):
        tokenize(source, out, tokenizer=path)
    path, begin = write_tokenizer(tmp_path / "other.json"), job.begin
    monkeypatch.setattr(job, "begin", lambda *plan, **more: (begin(*plan, **more), write_tokenizer(path, size=9999)))
    with pytest.raises(riffle.RiffleError, match="has changed since the job was planned"):
        tokenize(write_texts(source, ["a"]), out, tokenizer=path)


def test_a_byte_that_the_vocabulary_lacks_gives_the_ids_of_tokenizers(tmp_path, out):
    name, texts = hub_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), ["a\x1db", "\x13 1", "\U000c0000"]
    tokenize(
        write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts]), out, tokenizer=name, eos="<|endoftext|>"
    )
    oracle = Tokenizer.from_file(str(name))
    assert read_with_megatron(out) == [[*oracle.encode(text).ids, 0] for text in texts]
