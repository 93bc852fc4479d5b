"""A chart gives the numbers that were logged, and zooms with the others."""
# ruff: noqa: RUF001 (the page has a minus sign, a dash and a times sign)

import json
from statistics import fmean

import pytest

from tests.outputs.monitoring.folders import healthy_steps, run_folder, write
from tests.outputs.report.reading import (
    BENCHMARK,
    PHONE,
    chart,
    keys_of,
    place_in,
    point_at,
    rows_of,
    shown_steps,
    step_of,
    zoom_to,
)
from tests.runs import metrics

GIB = 2**30


def test_a_steps_time_is_its_own_and_a_mean_is_called_one(tmp_path, opened):
    steps = list(healthy_steps(101))
    steps[49] |= {"time/step": 0.153, "time/generate": 0.1, "tokens/sampled": 123_456.7}
    page = opened(run_folder(tmp_path, steps))
    times = chart(page, "Where a step")
    assert point_at(times, 0.49) == 50
    whole, generate, *_ = keys_of(times)
    assert whole == "the step 0.153 s" and generate.endswith("overall) 0.1 s")
    rewards = [row["reward/mean"] for row in steps[47:52]]
    said = f"reward/mean {rewards[2]:.3g} mean of steps 48 to 52 {fmean(rewards):.3g}"
    assert [keys_of(page.locator("#curves figure").first)] == [[said]]
    assert "tokens/sampled 123,457" in " ".join(keys_of(page.locator("#curves")))


def test_a_short_run_has_no_value_past_its_end(tmp_path, opened):
    long = run_folder(tmp_path / "long", healthy_steps(100), ["train.lr=0.1"])
    short = run_folder(tmp_path / "short", healthy_steps(10), ["train.lr=0.2"])
    reward = chart(opened(long, short), "Reward")
    last = f"{metrics(short)[-1]['reward/mean']:.3g}"
    assert keys_of(reward)[1] == f"train.lr=0.2 {last} at step 10"
    assert point_at(reward, 0.5) > 10 and keys_of(reward)[1] == "train.lr=0.2 –"


def test_a_run_of_40_steps_has_an_axis_to_40(tmp_path, opened):
    write(run_folder(tmp_path, healthy_steps(40)) / "plan.json", [{"steps": 100}])
    reward = chart(opened(tmp_path), "Reward")
    assert [point_at(reward, share) for share in (0.003, 0.5 - 1 / 78, 0.997)] == [1, 20, 40]


def test_a_drag_zooms_every_chart_and_a_button_leads_back(tmp_path, opened):
    page = opened(run_folder(tmp_path, healthy_steps(101)))
    back, reward = page.get_by_text("Show all steps"), chart(page, "Reward")
    assert back.is_disabled()
    point_at(reward, 0.2)
    page.mouse.down()
    point_at(reward, 0.4)
    page.mouse.up()
    assert shown_steps(page) == [21, 41]
    memory = chart(page, "Host memory")
    assert [point_at(memory, share) for share in (0.01, 0.99)] == [21, 41]
    assert step_of(reward) == 41 and 0 <= back.bounding_box()["y"] < 50
    back.click()
    assert point_at(chart(page, "Reward"), 0.997) == 101


def test_the_keyboard_reads_steps_and_zooms(tmp_path, opened):
    page = opened(run_folder(tmp_path, steps := list(healthy_steps(100))))
    page.get_by_label("zoom out").focus()
    for key in ("Tab", "Tab", "Tab", "Home", "Shift+ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    reward = chart(page, "Reward")
    assert step_of(reward) == 12 and f" {steps[11]['reward/mean']:.3g} " in keys_of(reward)[0]
    page.keyboard.press("+")
    assert shown_steps(page) == [6, 56]
    page.keyboard.press("End")
    assert shown_steps(page) == [50, 100]
    page.keyboard.press("0")
    assert shown_steps(page) == [0, 100]


def test_one_finger_reads_and_two_zoom(tmp_path, opened):
    page = opened(run_folder(tmp_path, healthy_steps(101)), **PHONE)
    reward, screen = chart(page, "Reward"), page.context.new_cdp_session(page)

    def touch(kind, *shares):
        places = [dict(zip("xy", place_in(reward, share), strict=True)) for share in shares]
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": places})

    touch("touchStart", 0.3)
    touch("touchEnd")
    assert step_of(reward) == 31
    touch("touchStart", 0.4, 0.6)
    touch("touchMove", 0.1, 0.9)
    touch("touchEnd")
    assert shown_steps(page) == pytest.approx([38.5, 63.5], abs=1)
    page.get_by_text("Show all steps").tap()
    assert shown_steps(page) == [0, 101]


def test_a_page_of_50_000_steps_is_under_5_mb_and_shows_logged_numbers(tmp_path, opened):
    BENCHMARK["make_run"](tmp_path, 50_000)
    steps = metrics(tmp_path)
    steps[31_336] |= {"time/step": 1234.0}
    steps[20_002] |= {"grad_norm": None}
    write(tmp_path / "metrics.jsonl", steps)
    page = opened(tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 5e6
    assert "grad_norm was not finite\nAt step 20,003" in page.inner_text("#diagnoses")
    assert page.locator("[name=step] option").count() >= 7

    def check(title, name, unit=""):
        figure = chart(page, title)
        for share in (0.1, 0.37, 0.62, 0.9):
            step, key = point_at(figure, share), keys_of(figure)[0]
            assert abs(step - 50_000 * share) < 200 and "at step" not in key
            assert f" {steps[step - 1][name]:.3g}{unit}" in key

    check("Reward", "reward/mean")
    check("Where a step", "time/step", " s")
    first, _, last, mean = keys_of(chart(page, "Reward"))[0].replace(",", "").split()[-4:]
    assert mean == f"{fmean(row['reward/mean'] for row in steps[int(first) - 1 : int(last)]):.3g}"
    zoom_to(page, 31_300, 31_400)
    times = chart(page, "Where a step")
    assert point_at(times, 0.37) == 31_337 and keys_of(times)[0] == "the step 1,234 s"


def test_time_and_memory_stand_beside_the_plan_with_a_word_where_they_differ(tmp_path, opened):
    used = {"time/step": 30, "time/generate": 25, "time/train": 4, "time/reshard": 0.1}
    used |= {"memory/trainer/device_peak_bytes": 50 * GIB, "memory/all/host_peak_bytes": 11.3 * GIB}
    used |= {"memory/generator/device_peak_bytes": 10 * GIB, "memory/trainer/host_peak_bytes": GIB}
    steps = [row | used for row in healthy_steps(5)]
    steps[0] |= {"time/train": 400}  # The first step compiles.
    plan = json.loads((run_folder(tmp_path, steps) / "plan.json").read_text())
    times = {"generate": 5, "train": 4.4, "reshard": 1, "annotate": 1}
    sizes = {"trainer/device": 52, "generator/device": 20, "all/host": 8.16}
    plan["predictions"] = {
        "caveat": "No GPU has checked these.",
        "seconds": [
            {"phase": name, "metric": f"time/{name}", "predicted": x, "low": x / 2, "high": 2 * x}
            for name, x in times.items()
        ],
        "bytes": [
            {"phase": name, "metric": f"memory/{name}_peak_bytes", "predicted": size * GIB}
            for name, size in sizes.items()
        ],
    }
    plan["host"] = {"processes": 2 * GIB}
    plan["placements"] = [{"phases": {"generate": {"kv_cache": GIB}, "step": {"weights": 3 * GIB}}}]
    write(tmp_path / "plan.json", [plan])
    page = opened(tmp_path)
    assert rows_of(page, ".plan") == [
        ["Time: generate", "5 s (2.5 to 10)", "25 s", "5 times slower than predicted"],
        ["Time: train", "4.4 s (2.2 to 8.8)", "4 s", "within the range"],
        ["Time: reshard", "1 s (0.5 to 2)", "0.1 s", "10 times faster than predicted"],
        ["Memory: trainer/device", "52 GiB", "50 GiB", "as predicted"],
        ["Memory: generator/device", "20 GiB", "10 GiB", "50% less than predicted"],
        ["Memory: all/host", "8.16 GiB", "11.3 GiB", "38% more than predicted"],
    ]
    assert "No GPU has checked these." in page.inner_text(".plan")
    trainer, _, *parts = rows_of(page, ".parts")
    assert trainer == ["trainer", "1 GiB", "50 GiB"]
    assert parts == [["weights", "3 GiB"], ["processes", "2 GiB"]]
    levels = ["planned, for all of them 60 GiB", "the device 80 GiB"]
    assert keys_of(chart(page, "Peak of")) == ["trainer 50 GiB", "generator 10 GiB", *levels]


def test_an_axis_of_memory_is_labelled_in_its_unit(tmp_path, opened):
    page = opened(run_folder(tmp_path, healthy_steps(5)))
    page.add_init_script(
        "window.labels = []; CanvasRenderingContext2D.prototype.fillText = x => labels.push(x)"
    )
    page.reload()
    chart(page, "Peak of")
    page.wait_for_function("['0 GiB', '32 GiB', '64 GiB'].every(x => labels.includes(x))")
