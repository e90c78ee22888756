from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from support import topic_rows
from task_data import ROWS

import bertie
from bertie.formats.tables.records import Span
from bertie.tasks.base import Mistake
from bertie.workflows.reports import tables

HOSTILE = "<script>document.title = 'ran'</script><img src=x onerror=alert(1)>"


def opened(browser, folder):
    page, faults = browser.new_page(), []
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))
    page.goto((folder / "report.html").as_uri())
    assert not faults
    drawn = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    assert len(drawn) >= 2
    assert all(drawn)
    assert page.evaluate("document.body.scrollWidth <= window.innerWidth")
    return page


def test_a_taggers_report_has_its_verdict_its_curve_and_the_types_that_it_confuses(
    pretrained, tmp_path
):
    rows = ROWS["tag"](120)
    for row in rows[::2]:
        row["entities"] = [e | {"label": e["label"].replace("LOC", "GPE")} for e in row["entities"]]
    model = bertie.finetune(rows, tmp_path, model=pretrained, method="probe")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    headings = [
        "model&#39;s F1 will be",
        "Would more labels pay?",
        "cannot tell apart",
        "Each label",
        "Confusions",
    ]
    assert [page.index(each) for each in headings] == sorted(map(page.index, headings))
    lookalikes = page.partition("cannot tell apart")[2].partition("</table>")[0]
    assert [kind in lookalikes for kind in ("GPE", "LOC", "PER")] == [True, True, False]
    assert f"{model.summary['valid']['f1/GPE']:.3f}" in page


@pytest.mark.browser
@pytest.mark.parametrize("task", ROWS)
def test_each_tasks_report_opens_and_shows_its_mistakes(task, browser, pretrained, tmp_path):
    rows = ROWS[task](40)
    model = bertie.finetune(
        rows, tmp_path, model=pretrained, valid=rows, keep_overlap=True, max_steps=2, lr=1e-6
    )
    page = opened(browser, tmp_path)
    assert float(page.inner_text("#headline")) in [
        pytest.approx(value, abs=1e-3) for value in model.summary["valid"].values()
    ]
    assert "Largest errors" in page.content() or "Most confident mistakes" in page.content()
    page.goto(Path(f"{tmp_path}-mistakes.html").as_uri())
    assert page.locator("article").count() > 0
    assert (page.locator("article mark").count() > 0) == (task in ("tag", "qa"))
    card = (tmp_path / "README.md").read_text()
    assert "bertie" in ModelCard(card).data.tags
    assert str(pretrained.parent) not in card
    texts = [value for row in rows for value in row.values() if isinstance(value, str)]
    assert not any(text in card for text in texts if text.count(" ") > 2)


@pytest.mark.browser
def test_the_pretraining_report_opens(browser, pretrained, corpus, tmp_path):
    bertie.pretrain(
        corpus.folder, tmp_path, model=pretrained, max_steps=2, batch_size=2, max_examples=4
    )
    assert "masked-LM accuracy" in opened(browser, tmp_path).inner_text("table")


@pytest.mark.browser
def test_users_text_stays_text(browser, pretrained, tmp_path):
    rows = [{"text": f"{HOSTILE} {index}", "label": f"<b>{index % 2}</b>"} for index in range(12)]
    bertie.finetune(
        rows,
        tmp_path,
        model=pretrained,
        valid=rows,
        keep_overlap=True,
        max_steps=1,
        task="classify",
    )
    page = opened(browser, tmp_path)
    assert page.title() != "ran"
    page.goto(Path(f"{tmp_path}-mistakes.html").as_uri())
    assert page.title() != "ran"
    assert HOSTILE in page.inner_text("article")
    assert "<b>" not in (tmp_path / "README.md").read_text()


def test_someone_elses_readme_is_kept(pretrained, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    bertie.finetune(topic_rows(9), tmp_path, model=pretrained, max_steps=1, report=False)
    assert (tmp_path / "README.md").read_text() == "mine"
    assert (tmp_path / "MODEL_CARD.md").exists()


def test_many_classes_are_listed_and_a_few_are_a_matrix():
    assert tables.confusions("aab", "abb")["matrix"] == [
        ("a", [(1, 0.5), (1, 0.5)]),
        ("b", [(0, 0), (1, 1)]),
    ]
    gold = [str(number) for number in range(77)] * 2
    assert tables.confusions(gold, ["1", *gold[1:]]) == {"pairs": [["0", "1", 1, 0.5]]}


def test_a_mistake_deep_in_a_long_text_is_shown():
    text = "word " * 2000 + "Oslo" + " word" * 2000
    shown = tables.mistake(1, Mistake(0.0, text, [Span(10_000, 10_004, "LOC")], []))
    assert ("Oslo", "LOC", True) in shown["expected"]
    assert "Oslo" in shown["found"][-1][0]
    assert sum(len(part) for part, *_ in shown["expected"]) < 1000


@pytest.mark.browser
def test_a_probes_report_has_a_learning_curve_and_names_lookalike_labels(
    browser, embedder, tmp_path
):
    rows = topic_rows(90)
    for row in rows[::6]:
        row["label"] = "payments"  # half of the rows about billing
    bertie.finetune(rows, tmp_path, model=embedder)
    page = opened(browser, tmp_path)
    assert page.locator("img[alt='Learning curve']").count() == 1
    assert "a probe" in page.inner_text("h2:text('What was tried') ~ div >> nth=0")
    lookalikes = page.inner_text("h2:text('cannot tell apart') ~ div >> nth=0")
    assert ("billing\tpayments" in lookalikes, "delivery" in lookalikes) == (True, False)
