"""The `language` kind against py3langid and fastText, and what lite does with pages that it cannot read."""

import json
import random
import subprocess
import sys
import unicodedata

import fasttext
import numpy as np
import pyarrow as pa
import pytest
from helpers import cli, read_jsonl, read_rows, write_jsonl, write_profile
from py3langid.langid import MODEL_FILE, LanguageIdentifier

import riffle
from riffle.annotators import pull
from riffle.annotators.base import load_starter
from riffle.annotators.language import tables
from riffle.annotators.language.model import identify, plainly_foreign
from riffle.annotators.language.scoring import log_likelihoods
from riffle.annotators.lite.annotator import LiteAnnotator
from riffle.kernels.buffers import value_bytes

PAGES = {
    "en": "The river rises in the hills and flows to the sea, and in spring it floods the fields along its banks.",
    "de": "Der Fluss entspringt in den Hügeln und fließt zum Meer, und im Frühling überschwemmt er die Felder.",
    "fr": "La rivière prend sa source dans les collines et coule vers la mer, et au printemps elle inonde les champs.",
    "es": "El río nace en las colinas y corre hacia el mar, y en primavera inunda los campos de sus orillas.",
    "nl": "De rivier ontspringt in de heuvels en is breed of smal, en in het voorjaar is het land overstroomd.",
    "tr": "Nehir tepelerde doğar ve denize akar, ilkbaharda ise kıyısındaki tarlaları sular altında bırakır.",
    "ru": "Река берёт начало в холмах и течёт к морю, весной же она заливает поля вдоль своих берегов.",
    "el": "Το ποτάμι πηγάζει από τους λόφους και κυλά προς τη θάλασσα, και την άνοιξη πλημμυρίζει τα χωράφια.",
    "vi": "Con sông bắt nguồn từ những ngọn đồi và chảy ra biển, vào mùa xuân nó làm ngập các cánh đồng.",
    "zh": "这条河发源于山区。它流向大海。每年春天它都会淹没两岸的田地。",
    "ja": "この川は丘から流れ出て海へ向かい、春になると岸辺の畑を水浸しにします。",
}
FOREIGN = {code: text for code, text in PAGES.items() if code != "en"}
NOTICE = "We use cookies to give you the best of the site, and you agree to that with the terms and the policy."
NUMBERS = "".join(f"{row} | {row * 7.13:.2f} | {row * row}\n" for row in range(300))


def strings(texts):
    return pa.array(["", *texts], pa.large_string())[1:]


def languages(texts):
    return identify(strings(texts))[0].to_pylist()


def built(folder, texts, *steps, **output):
    write_jsonl(folder / "in/a.jsonl", [{"id": number, "text": text} for number, text in enumerate(texts)])
    recipe = {"source": {"web": {"path": folder / "in"}}, "step": list(steps), "output": output}
    summary = riffle.build(recipe, folder / "out", update=True)
    return summary, sorted(read_rows(folder / "out/data"), key=lambda row: row["id"])


@pytest.fixture(scope="module")
def library():
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


@pytest.fixture(scope="module")
def sentences(shared):
    return read_jsonl(shared / "sentences-75-languages.jsonl.gz")


def test_the_kernel_weighs_a_text_as_the_library_does(library):
    texts, own = [*PAGES.values(), NUMBERS, "the " * 500, "\0rivers\0flowing"], tables.load_tables()
    found = (
        log_likelihoods(*value_bytes(strings(texts)), (own["seeds"], own["slots"]), own["costs"])[:, :142]
        + own["priors"]
    )
    np.testing.assert_allclose(found, [library._raw_score(text.encode()) for text in texts], rtol=1e-4)


def test_sentences_are_right_as_often_as_with_the_library(library, sentences):
    texts, right = ([row[key] for row in sentences] for key in ("text", "language"))
    ours, theirs = np.array(languages(texts)), np.array([library.classify(text)[0] for text in texts])
    assert (ours == right).sum() >= (theirs == right).sum() and (ours == theirs).mean() > 0.995


@pytest.mark.parametrize("middle", ["", NUMBERS, "Home\nAbout\nContact\nLog in\n" * 40, NOTICE * 4], ids=len)
def test_pages_in_30_languages_are_right_whatever_is_in_their_middle(sentences, middle):
    codes = "ar bg ca cs da de el es et fa fi fr he hi hu it ja ko lt nl pl pt ro ru sk sv th tr uk zh"
    right, pages = [], []
    for code in codes.split():
        own = [row["text"] for row in sentences if row["language"] == code]
        pages += ["\n".join([*own[at : at + 10], middle, *own[at + 10 : at + 20]]) for at in range(0, 200, 20)]
        right += [code] * 10
    assert (np.array(languages(pages)) == right).mean() >= 0.985
    assert plainly_foreign(strings(pages)).null_count <= 0.015 * len(pages)


def test_english_web_pages_pass_finewebs_filter_and_are_not_foreign(shared):
    texts = strings(row["text"] for row in read_jsonl(shared / "web/dclm-pool.jsonl.zst"))
    codes, scores = (own.to_numpy(zero_copy_only=False) for own in identify(texts))
    assert ((codes == "en") & (scores > 0.65)).mean() > 0.995
    assert plainly_foreign(texts).null_count >= 0.999 * len(texts)


@pytest.mark.parametrize("form", [str, str.upper, lambda text: unicodedata.normalize("NFD", text)])
def test_capitals_and_decomposed_letters_change_nothing(form):
    assert languages(map(form, PAGES.values())) == list(PAGES)
    assert languages(form(f"{text}\n" * 200) for text in PAGES.values()) == list(PAGES)


def test_turkish_capitals_get_their_own_lower_case():
    codes, scores = identify(strings([PAGES["tr"].lower(), PAGES["tr"].replace("i", "İ").upper()]))
    assert codes.to_pylist() == ["tr", "tr"] and scores[0] == scores[1]


def test_a_value_depends_on_its_text_alone():
    texts = [text * times for text in PAGES.values() for times in (1, 7, 300)] * 40
    random.Random(0).shuffle(texts)
    alone = {text: identify(strings([text]))[1][0].as_py() for text in set(texts)}
    assert identify(strings(texts))[1].to_pylist() == [alone[text] for text in texts]


def test_the_step_adds_two_columns_that_are_null_without_features(tmp_path):
    nothing = ["", " \n\t", "1234 5678", NUMBERS, "!?", "🙂🙂"]
    summary, rows = built(tmp_path, [*PAGES.values(), *nothing], {"kind": "language"})
    assert list(summary.steps) == ["language"]
    assert [row["language"] for row in rows] == [*PAGES, *[None] * len(nothing)]
    assert all(0.65 < row["language_score"] <= 1 for row in rows[: len(PAGES)])
    assert {row["language_score"] for row in rows[len(PAGES) :]} == {None}


def test_its_values_are_stored_whatever_the_column(tmp_path, monkeypatch, in_this_process):
    _, before = built(tmp_path, PAGES.values(), {"kind": "language"})
    monkeypatch.setattr("riffle.steps.annotate.load_starter", None)
    _, after = built(tmp_path, PAGES.values(), {"kind": "language", "column": "lang"})
    assert [(r["lang"], r["lang_score"]) for r in after] == [(r["language"], r["language_score"]) for r in before]
    assert tables.model_file().checksum[:16] in (tmp_path / "out/.riffle/plan.json").read_text()


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"file": "model.bin"}, "`file` names a file within `model`"),
        ({"model": "gone.bin"}, "does not exist"),
        ({"model": __file__}, "not a usable fastText classifier"),
        ({"thresholds": list(range(19))}, "a language is none"),
    ],
)
def test_keys_that_cannot_work_are_refused(tmp_path, keys, named):
    with pytest.raises(riffle.RefusedError, match=named):
        built(tmp_path, ["text"], {"kind": "language", **keys})


@pytest.mark.parametrize("label", ["__label__{}", "__label__{}_Latn"])
def test_a_fasttext_model_takes_the_place_of_the_default(tmp_path, label):
    lines = [f"{label.format(code)} {text.lower()}\n" for code, text in PAGES.items()]
    (tmp_path / "lines.txt").write_text("".join(lines * 50))
    options = {"minn": 2, "maxn": 4, "dim": 16, "bucket": 5003, "lr": 1, "epoch": 30, "thread": 12, "verbose": 0}
    model = fasttext.train_supervised(str(tmp_path / "lines.txt"), **options)
    model.save_model(str(tmp_path / "lid.bin"))
    texts = [f"{text}\n" * 100 for text in PAGES.values()]
    step = {"kind": "language", "model": str(tmp_path / "lid.bin")}
    _, rows = built(tmp_path, [*texts, PAGES["ru"].upper(), "12 34"], step)
    assert [row["language"] for row in rows] == [*PAGES, "ru", None]
    expected = [model.f.predict(text.replace("\n", " ") + "\n", 1, 0.0, "strict")[0][0] for text in texts]
    np.testing.assert_allclose([row["language_score"] for row in rows[:-2]], expected, atol=2e-5)
    profile = write_profile(tmp_path / "p.toml", step, {"kind": "language", "column": "other"})
    assert [own["model"] for own in pull.list_models(profile=profile)["models"]] == [step["model"]]


def test_a_damaged_or_unwritable_cache_costs_only_time(cache, monkeypatch):
    def checksums():
        return {name: hash(own.tobytes()) for name, own in tables.load_tables.__wrapped__().items()}

    first = checksums()
    (stored,) = (cache / "languages").iterdir()
    stored.write_bytes(stored.read_bytes()[:-100])
    assert checksums() == first
    stored.unlink()
    monkeypatch.setattr("riffle.storage.cache_folder.can_write", lambda *_, **__: False)
    assert checksums() == first and not stored.exists()


def test_english_prose_needs_no_language_model():
    code = (
        "import sys, pyarrow as pa; from riffle.annotators.language import model, tables\n"
        "assert 'numba' not in sys.modules\n"
        f"model.plainly_foreign(pa.array([{PAGES['en']!r}, 'warm up the kernels', ''], pa.large_string()))\n"
        "print(tables.load_tables.cache_info().misses)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0\n"


def test_a_notice_in_english_does_not_hide_a_foreign_page():
    pages = [f"{NOTICE}\n{text * 6}" for text in FOREIGN.values()]
    assert plainly_foreign(strings([*FOREIGN.values(), *pages])).to_pylist() == [*FOREIGN, *FOREIGN]


def test_english_that_is_not_prose_is_not_foreign():
    odd = [
        *("", "OK", NUMBERS, f"Results\n{NUMBERS}", PAGES["en"].upper(), "def f(x):\n    return x[0] + len(x)\n" * 9),
        "Speakers\nMaria Rossi, University of Leeds\nJan de Vries, City Hospital\nYuki Tanaka, Research Director",
        f"{PAGES['en'] * 3} Printers fill a page with lorem ipsum dolor sit amet. {PAGES['en']}",
        f"{PAGES['en'] * 2} {PAGES['fr']} {PAGES['en'] * 2}",
    ]
    assert plainly_foreign(strings(odd)).to_pylist() == [None] * len(odd)


def test_run_leaves_foreign_pages_unscored_and_says_so(tmp_path, out):
    write_jsonl(tmp_path / "in/a.jsonl", [{"id": code, "text": text} for code, text in PAGES.items()])
    printed = cli("run", tmp_path / "in", out).stdout
    rows = {row["id"]: row for row in read_rows(out / "shuffled")}
    assert {code for code, row in rows.items() if row["quality_category"] == "Unscored"} == set(FOREIGN)
    (score,) = load_starter((LiteAnnotator(column="score"),))(strings([PAGES["en"]]), {})()
    assert rows["en"]["lite_edu_score"] == pytest.approx(score[0].as_py()) and rows["de"]["word_count"] == 17
    for text in (printed, (out / "report.html").read_text(), cli("annotate", tmp_path / "in", tmp_path / "a").stdout):
        assert "10 pages in another language" in text and "a model for their language" in " ".join(text.split())
    summary = json.loads(cli("run", tmp_path / "in", out, "--json", "--update", "--repeat", "High=2,Unscored=0").stdout)
    assert (summary["unscored_for_language"], summary["rows_out"]) == ({"lite_edu_score": 10}, 1)
    assert len(summary["report"]["warnings"]) == 1


def test_a_build_counts_them_in_joined_steps_and_from_stored_values(tmp_path):
    steps = [{"kind": "language"}, {"kind": "lite", "column": "edu"}]
    summary, rows = built(tmp_path, PAGES.values(), *steps)
    assert [row["edu"] is None for row in rows] == [code != "en" for code in PAGES]
    assert summary.unscored_for_language == {"edu": 10} and "10 pages in another" in summary.report["warnings"][0]
    summary, rows = built(tmp_path, PAGES.values(), *steps, {"kind": "keep", "top": 1, "by": "edu"})
    assert summary.unscored_for_language == {"edu": 10} and [row["language"] for row in rows] == ["en"]


def test_an_input_that_is_all_foreign_is_kept_but_cannot_be_calibrated(tmp_path):
    steps = [{"kind": "lite", "column": "edu"}, {"kind": "bucket", "calibrate": True}]
    _, rows = built(tmp_path, FOREIGN.values(), *steps, group="quality_category", repeat={"High": 2})
    assert [row["quality_category"] for row in rows] == ["Unscored"] * 10
    summary = riffle.run(tmp_path / "in", tmp_path / "run", repeat="High=2")
    assert summary.rows_out == summary.categories["Unscored"] == 10
    with pytest.raises(riffle.DataError, match="lite-v1 scores only English"):
        riffle.run(tmp_path / "in", tmp_path / "run", calibrate=True, update=True)
