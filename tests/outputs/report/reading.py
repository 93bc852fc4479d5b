"""What a reader does with the page."""

import runpy

from tests.outputs.monitoring.folders import write
from tests.runs import ROOT

BENCHMARK = runpy.run_path(str(ROOT / "scripts/benchmark_report.py"))
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}


def chart(page, title):
    """Scroll to the first chart whose title starts so, and wait until it is drawn."""
    figure = page.locator(f"xpath=//figure[figcaption[starts-with(., {title!r})]]").first
    figure.evaluate("figure => figure.scrollIntoView({block: 'center'})")
    figure.locator("canvas").wait_for()
    return figure


def place_in(figure, share):
    box = figure.locator(".u-over").bounding_box()
    return box["x"] + share * box["width"], box["y"] + box["height"] / 2


def point_at(figure, share):
    """Move the mouse to a share of the chart's width, and return the step that it names."""
    figure.page.mouse.move(*place_in(figure, share))
    return step_of(figure)


def step_of(figure):
    return int(figure.locator(".where").inner_text().removeprefix("step ").replace(",", ""))


def keys_of(figure):
    return [" ".join(text.split()) for text in figure.locator(".key").all_inner_texts()]


def rows_of(page, where):
    rows = page.locator(f"{where} tr:has(td)").all()
    return [[cell.strip() for cell in row.locator("td").all_inner_texts()] for row in rows]


def shown_steps(page):
    return [int(each.input_value()) for each in page.locator(".zoom input").all()]


def zoom_to(page, first, last):
    for field, step in zip(page.locator(".zoom input").all()[::-1], (last, first), strict=True):
        field.fill(str(step))
        field.press("Enter")


def set_status(run, state, step, reason=""):
    write(run / "status.json", [{"state": state, "step": step, "reason": reason}])


def line(group, prompt, response="r", **more):
    """Make a line of a log of responses."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    values = {"group": group, "prompt": messages, "response": response, "source": "s"}
    return values | {"reward": 0, "loss_mask": [0, 1]} | more
