"""The manual's Python snippets run as they stand."""

import re
import shutil

import pytest
from helpers import ROOT, hub_tokenizer

import riffle

PAGES = ["README.md", "docs/corpus.md", "docs/datasets.md"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("data", "corpus"):
        shutil.copytree(ROOT / "examples/input", tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", PAGES)
def test_snippets_run_and_print_what_the_page_shows(folder, page, capsys):
    snippets = blocks(page, "python")
    assert snippets
    for snippet in snippets:
        for repository in re.findall(r'from_pretrained\("(.*?)"', snippet):
            hub_tokenizer(repository)
        exec(snippet, {})
    printed = capsys.readouterr().out
    assert all(shown in printed for shown in blocks(page, "text") if not shown.startswith("$"))


def test_the_mixture_file_loads(folder):
    (folder / "mix.yaml").write_text(*blocks("docs/datasets.md", "yaml"))
    (folder / "my_steps.py").write_text("def tokenize(row):\n    return {'mapped': True}\n")
    assert sum("mapped" in row for row in riffle.load_mixture("mix.yaml")) == 300
