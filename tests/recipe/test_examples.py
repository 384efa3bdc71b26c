import os
import re
import subprocess
import sysconfig

import pytest
from helpers import EXAMPLE_TEXTS, ROOT, read_rows, snapshot, write_jsonl

import riffle
from riffle.annotators.profile import annotator_of
from riffle.keys import read_toml

RECIPES = ROOT / "examples/recipes"
ENGLISH = {"tides", "cells", "fractions", "weekend", "printing", "ecosystems"}


def pages(folder):
    return sorted(row["url"].rpartition("/")[2] for row in read_rows(folder))


def test_fineweb_keeps_the_english_prose_once_and_masks_it(out):
    summary = riffle.build(RECIPES / "fineweb.toml", out)
    assert pages(out / "data") == sorted(ENGLISH) and summary.steps["block"]["dropped"] == {"listed domain": 1}
    text = "\n".join(row["text"] for row in read_rows(out / "data"))
    assert "email@example.com" in text and not re.search(r"anna|cookies|\[1]", text)


@pytest.mark.parametrize("name", ["fineweb-edu", "dclm"])
def test_a_score_chooses_lessons(name, out):
    riffle.build(RECIPES / f"{name}.toml", out)
    assert set() < set(pages(out / "data")) <= ENGLISH - {"weekend"}


def test_nemotron_has_a_folder_for_each_category(out):
    riffle.build(RECIPES / "nemotron-cc.toml", out)
    for folder in (out / "data").iterdir():
        assert {row["quality_category"] for row in read_rows(folder)} == {folder.name}
    assert set(pages(out / "data")) == ENGLISH and len(list((out / "data").iterdir())) > 1


def test_the_german_recipe_keeps_german_prose(out):
    riffle.build(RECIPES / "fineweb-2-german.toml", out)
    assert pages(out / "data") == ["brot", "wasser"]


@pytest.mark.parametrize("name", ["fineweb-edu", "dclm"])
def test_the_step_in_a_comment_has_valid_keys(name, tmp_path):
    lines = re.findall(r"^# {7}(.*\n)", (RECIPES / f"{name}.toml").read_text(), re.MULTILINE)
    (tmp_path / "step.toml").write_text("".join(lines))
    assert "/" in annotator_of(read_toml(tmp_path / "step.toml", "step"), name).model


def test_fineweb_takes_real_crawl_files_and_pages_together(shared, out):
    recipe = read_toml(RECIPES / "fineweb.toml", "recipe")
    recipe["step"][0]["domains"] = RECIPES / "blocked.txt"
    recipe["source"] = {name: {"path": shared / name} for name in ("crawl", "web")}
    with pytest.warns(UserWarning, match="whirlwind.* the same pages"):
        summary = riffle.build(recipe, out)
    assert 7000 < summary.rows_out < 7750 and summary.rows_in > 12_934
    assert riffle.sql(out, "select distinct language from data")[0].to_pylist() == ["en"]


def test_each_step_of_the_demo_that_can_drop_pages_does(out):
    steps = riffle.build(ROOT / "examples/recipe.toml", out).steps
    assert [name for name, step in steps.items() if not step["dropped"]] == ["language", "edu"]


def test_the_demo_takes_another_input_and_the_folder_of_a_run(tmp_path):
    def demo(**variables):
        variables = {"RIFFLE_INPUT": "", "RIFFLE_OUTPUT": "work/demo"} | variables
        path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
        subprocess.run(
            [ROOT / "examples/demo.sh"], cwd=tmp_path, env=os.environ | variables | {"PATH": path}, check=True
        )
        return {row["text"] for row in read_rows(tmp_path / "work/demo/data")}

    riffle.run(ROOT / "examples/input", tmp_path / "work/demo")
    earlier = snapshot(tmp_path / "work/demo")
    write_jsonl(tmp_path / "-my $files/a.jsonl", [{"body": "One short text."}])
    assert demo(RIFFLE_INPUT="-my $files") == {"One short text."}
    assert demo(RIFFLE_INPUT=str(ROOT / "examples/input")) == set(EXAMPLE_TEXTS)
    assert [snapshot(folder) for folder in tmp_path.glob("work/demo-of-run.*/demo")] == [earlier]
