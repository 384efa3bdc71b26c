"""The manual's commands and snippets run as they stand, and its links and lists are right."""

import gzip
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from functools import cache
from importlib.metadata import metadata
from pathlib import Path
from types import ModuleType

import pyarrow.parquet as pq
import pytest
import shell_commands as commands
from helpers import EXAMPLE_TEXTS, ROOT, hub_tokenizer, read_jsonl, read_rows, write_jsonl, write_parquet
from markdown_it import MarkdownIt
from packaging.requirements import Requirement

import riffle
from riffle.annotators.profile import ANNOTATORS, read_profile
from riffle.recipe.file import Document, read_recipe
from riffle.steps.table import STEPS

PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
HUB_TOKENIZERS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")

# A block of shell commands that has one of these is checked by `check_without_running`. All others are run.
NOT_RUN = {
    r"^sbatch |--executor slurm": "needs SLURM",
    r"s3://|hf://": "needs a store; tests/stores runs such commands",
    r"--executor ray": "needs Ray",
    r"^riffle models pull": "downloads gigabytes",
    r"^pretrain_gpt\.py": "needs Megatron and a GPU",
    r"^(make|pip) ": "makes an environment; CI does",
    r"^python -m ": "test_toolkit.py runs it",
    r"^eval ": "test_cli.py runs it in the shell",
}

pytestmark = pytest.mark.xdist_group("docs")


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def blocks(page):
    return [(token.info, token.content) for token in tokens(page) if token.type == "fence"]


def file_name(block):
    named = re.match(r"# (\w+\.\w+)\n", block)
    return named and named[1]


def check_without_running(words):
    match words:
        case ["make", target]:
            subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True, capture_output=True)
        case ["pip", "install", wanted]:
            requirement = Requirement(re.sub(r"^\.", "riffle-data", wanted))
            assert requirement.name == "riffle-data" and (requirement.url or wanted.startswith("."))
            assert requirement.extras <= set(metadata("riffle-data").get_all("Provides-Extra"))
        case ["eval", substitution]:
            commands.parse(shlex.split(substitution[2:-1]))
        case ["export", setting]:
            assert f"`{setting.partition('=')[0]}`" in (ROOT / "docs/reference/variables.md").read_text()
        case ["pretrain_gpt.py", *_]:
            pass  # Its parser is not in megatron-core. test_tokenize.py gives the file to Megatron's reader.
        case _:
            commands.parse(words)


def without_numbers(text):
    """Nor the plurals that follow them."""
    return re.sub(r"(?<=N )([a-z]+)s\b", r"\1", re.sub(r"\b[0-9a-f]{12}\b|\d[\d,.]*( [kMG]?B)?", "N", text)).split()


def funnel(text):
    return [line for line in text.splitlines() if "%  #" in line]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Holds the files that the manual takes for granted."""
    for name in ("data", "corpus"):
        shutil.copytree(ROOT / "examples/input", tmp_path / name)
    shutil.copytree(ROOT / "examples/crawl", tmp_path / "crawl")
    chat = [{"role": "user", "content": "What is 2 + 2?"}, {"role": "assistant", "content": "4"}]
    write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat}])
    labelled = [{"text": text[:size], "score": size} for text in EXAMPLE_TEXTS for size in (50, 100, 150, 200)]
    write_jsonl(tmp_path / "labelled.jsonl", labelled)
    write_damaged(tmp_path / "broken.parquet")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("q\n"))
    return tmp_path


def write_damaged(path):
    columns = {"id": range(3000), "text": [f"Page {number}" for number in range(3000)], "url": [""] * 3000}
    write_parquet(path, columns, row_group_size=1000, use_dictionary=False, write_page_checksum=True)
    chunk, data = pq.read_metadata(path).row_group(1).column(1), bytearray(path.read_bytes())
    data[chunk.data_page_offset + chunk.total_compressed_size // 2] ^= 0xFF
    path.write_bytes(data)


def with_a_source(name):
    if "[source." not in (text := Path(name).read_text()):
        Path(name).write_text(f'[source.web]\npath = "corpus"\n{text}')
    return name


def tiny_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=49152, **sizes))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_a_page_runs_from_top_to_bottom(page, folder, monkeypatch, capsys):
    text, script = (ROOT / page).read_text(), ModuleType("__main__")
    for repository in HUB_TOKENIZERS:
        if any(repository in block for _, block in blocks(page)):
            hub_tokenizer(repository)
    if "Trainer(model" in text:
        script.model = tiny_model()
    if "riffle cache why" in text:
        monkeypatch.setenv("RIFFLE_CACHE", str(folder / "cache"))

    for language, block in blocks(page):
        if name := file_name(block):
            Path(name).write_text(block)
        elif language == "python":
            exec(compile(block, page, "exec"), vars(script))
        elif language == "sh" and any(re.search(pattern, block, re.MULTILINE) for pattern in NOT_RUN):
            for words in commands.split_commands(block):
                check_without_running(words)
        elif language == "sh":
            for words in commands.split_commands(block):
                assert commands.run(words) == 0, words
        elif language == "console":
            command, _, shown = block.removeprefix("$ ").partition("\n")
            capsys.readouterr()
            assert commands.run(shlex.split(command)) == 0
            printed = capsys.readouterr().out
            assert without_numbers(printed) == without_numbers(shown) and funnel(printed) == funnel(shown)
        elif language == "text":
            assert block in capsys.readouterr().out
        elif language == "toml":
            if 'kind = "encoder"' in block:  # A recipe would download the model, and a profile does not.
                block = block.replace("[[step]]", "[[annotator]]")
            Path("shown.toml").write_text(block)
            if "[[annotator]]" in block:
                read_profile("shown.toml", None)
            else:
                document = Document.of(with_a_source("shown.toml"))
                assert read_recipe(document) and len(document.stores) == block.count("[store.")
        else:
            assert language == "json" and json.loads(block)


def test_each_reason_not_to_run_a_command_is_still_needed():
    scripts = "".join(block for page in PAGES for language, block in blocks(page) if language == "sh")
    assert [pattern for pattern in NOT_RUN if not re.search(pattern, scripts, re.MULTILINE)] == []


@pytest.fixture
def extensions(folder):
    """Makes the modules that the architecture page shows importable."""
    for _, block in blocks("docs/architecture.md"):
        (folder / file_name(block)).write_text(block)


def test_the_annotator_of_the_architecture_page_works(extensions, monkeypatch):
    from matches import Matches

    monkeypatch.setitem(ANNOTATORS, "matches", Matches)
    Path("p.toml").write_text('[[annotator]]\nkind = "matches"\ncolumn = "numbers"\npattern = "[0-9]+"\n')
    riffle.annotate("corpus", "out", profile="p.toml")
    counts = [row["numbers"] for row in read_rows(Path("out"))]
    assert any(counts) and counts == [len(re.findall("[0-9]+", text)) for text in EXAMPLE_TEXTS]


def test_the_filter_of_the_architecture_page_works(extensions, monkeypatch):
    from short import DropShort

    monkeypatch.setitem(STEPS, "short", DropShort)
    recipe = {"source": {"web": {"path": "corpus"}}, "step": [{"kind": "short", "least": 300}]}
    kept, short = ([text for text in EXAMPLE_TEXTS if (len(text) >= 300) == keeps] for keeps in (True, False))
    assert riffle.build(recipe, "out").steps["short"]["dropped"] == {"too short": len(short)}
    assert kept and sorted(row["text"] for row in read_rows(Path("out/data"))) == sorted(kept)
    details = riffle.sql("out", "select detail::int from rows where dropped_by = 'short'")[0].to_pylist()
    assert sorted(details) == sorted(map(len, short))
    recipe["step"][0]["least"] = 200
    with pytest.raises(riffle.RefusedError, match="step short: least was 300, now 200"):
        riffle.build(recipe, "out")


def test_the_format_of_the_architecture_page_works(extensions):
    Path("a.ltsv.gz").write_bytes(gzip.compress(b"text:one\turl:http://a\nbad\ntext:two\n"))
    script = """
from riffle.formats import table
table.FORMATS["ltsv"], table.LAYOUT_OF_SUFFIX["ltsv"] = table.Format(reader="ltsv:ltsv_records"), "ltsv"
import riffle
assert riffle.shuffle("a.ltsv.gz", "out", on_error="skip", workers=1).rows_rejected == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    rows = sorted(read_jsonl(Path("out/part-000000.jsonl")), key=lambda row: row["text"])
    assert rows == [{"text": "one", "url": "http://a"}, {"text": "two"}]


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    titles = (found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """The file and the anchor of each link or picture that stays in the repository."""
    children = (child for token in tokens(page) for child in token.children or ())
    for target in filter(None, (child.attrs.get("href") or child.attrs.get("src") for child in children)):
        if "://" not in target:
            name, _, anchor = target.partition("#")
            yield ((ROOT / page).parent / name if name else ROOT / page).resolve(), anchor


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_to_files_and_headings(page):
    assert [
        (to, anchor) for to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))
    ] == []


def test_the_readme_leads_to_every_page():
    assert {(ROOT / page).resolve() for page in PAGES[1:]} <= {to for to, _ in links("README.md")}


def test_the_manual_lists_exactly_the_public_names():
    table = (ROOT / "docs/reference/python.md").read_text().partition("\n## ")[0]
    listed = re.findall(r"`([\w.]+)`", "".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    assert sorted(listed) == sorted([*riffle.__all__, *(f"sft.{name}" for name in riffle.sft.__all__)])


def test_the_readme_shows_the_recipe_of_the_demo():
    assert ("toml", "# recipe.toml\n" + (ROOT / "examples/recipe.toml").read_text()) in blocks("README.md")


def test_help_explains_every_option():
    actions = (action for parser in commands.riffle_parsers() for action in parser._actions)
    assert [action.option_strings for action in actions if action.option_strings and not action.help] == []


def test_the_reference_names_every_step():
    page = (ROOT / "docs/reference/steps.md").read_text()
    assert [kind for kind in [*STEPS, *ANNOTATORS] if f"`{kind}`" not in page] == []
