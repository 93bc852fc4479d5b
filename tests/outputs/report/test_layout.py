"""The page on a phone, in both colour schemes, and in a notebook's frame."""

import html

import pytest

from hybridrl.outputs.report import page_of
from tests.outputs.monitoring.folders import add_evaluation, healthy_steps, run_folder, write
from tests.outputs.report.reading import PHONE, line, rows_of, set_status

LEAST_CONTRAST = """() => {
    const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(x => x / 255)
        .map(x => x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4)
        .reduce((sum, x, i) => sum + x * [0.2126, 0.7152, 0.0722][i], 0.05);
    const behind = node => (colour => colour.startsWith("rgba") ? behind(node.parentNode) : colour)(
        getComputedStyle(node).backgroundColor);
    return Math.min(...[...document.querySelectorAll("main *")].filter(x => x.innerText).map(x => {
        const ratio = light(getComputedStyle(x).color) / light(behind(x));
        return Math.max(ratio, 1 / ratio);
    }));
}"""


@pytest.fixture
def run(tmp_path):
    run = run_folder(tmp_path, healthy_steps(9))
    for step in (0, 9):
        add_evaluation(run, step, [1] * 20)
    prompt = [
        {"role": "system", "content": "Be brief. " * 140},
        {"role": "user", "content": "Why?"},
    ]
    rows = [line(0, prompt, advantage=x, finish_reason="length") for x in (1, -1)]
    write(run / "rollouts/000009.jsonl", rows)
    set_status(run, "failed", 9, "a reason")
    return run


def test_a_phone_shows_the_question_and_whole_tables(run, opened):
    page = opened(run, **PHONE)
    box, question = (page.locator(x).last.bounding_box() for x in (".prompt", ".prompt .turn"))
    assert question["y"] + question["height"] <= box["y"] + box["height"] < box["y"] + 200
    page.click("text=The recipe")
    page.wait_for_selector(".recipe td")
    cut = "all => all.filter(x => x.scrollWidth > x.clientWidth).length"
    assert page.locator(".table").count() >= 3 and page.locator(".table").evaluate_all(cut) == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_a_contrast_of_4_5(run, opened, scheme):
    page = opened(run, color_scheme=scheme)
    assert page.locator(".flag").count() == 2 and page.evaluate(LEAST_CONTRAST) >= 4.5


def test_no_change_is_called_so_and_a_difference_is_in_points(run, opened):
    page = opened(run)
    _, verdict, ends, interval, *_ = rows_of(page, "#evaluation")[0]
    assert (verdict, ends) == ("no change", "100% → 100%") and interval.endswith(" points")
    assert "%" not in page.locator("#evaluation figure").nth(1).locator(".key b").inner_text()


def test_every_section_has_a_link(run, opened):
    page = opened(run)
    ids = page.locator("section").evaluate_all("all => all.map(x => '#' + x.id)")
    assert page.locator("nav a").evaluate_all("all => all.map(x => x.hash)") == ids
    page.click("nav >> text=Evaluation")
    assert 0 < page.locator("#evaluation h2").bounding_box()["y"] < 150


def test_a_run_with_no_evaluation_says_how_to_get_one(tmp_path, opened):
    page = opened(run_folder(tmp_path, healthy_steps(3)))
    assert "It needs data.eval" in page.inner_text("#evaluation")
    assert page.locator("#evaluation figure").count() == 0


def test_the_page_works_in_a_frame_without_storage(run, opened):
    frame = f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(page_of([run]))}"></iframe>'
    (run / "notebook.html").write_text(f'<meta charset="utf-8">{frame}', "utf-8")
    inner = opened(run / "notebook.html").frames[1]
    inner.click("nav >> text=Training")
    inner.wait_for_selector("canvas")
    assert inner.inner_text(".status") == "Failed. Stopped at step 9: a reason"
