import io
import logging
import re
import shlex
import sys
from types import SimpleNamespace

import pytest

from hybridrl import InputError, exit_status_of
from hybridrl.cli import main
from hybridrl.cluster.actor import RayHandle
from hybridrl.outputs.monitoring import display
from hybridrl.outputs.monitoring.display import Display
from tests.outputs.monitoring.folders import HOSTILE
from tests.runs import EXAM, ROOT, metrics, rollouts, train

SPELT_OUT = r"<!-- \x1b[2J\x1b]0;x\x07 [/bold] \u202e\ud800"


@pytest.fixture
def screen(monkeypatch):
    """Puts a terminal on standard error, with the program's own handler."""

    def attach():
        terminal = io.StringIO()
        terminal.isatty = lambda: True
        monkeypatch.setattr(sys, "stderr", terminal)
        return terminal

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(logging.getLogger("hybridrl"), "handlers", [display._ToStandardError()])
    display.show_messages()
    return attach


def test_what_a_model_wrote_stays_text_under_the_live_bars(screen):
    terminal, shown = screen(), Display()
    with shown.activity("generate", 4):
        shown.sample(1, [{"content": HOSTILE}], lambda: f"{HOSTILE}\rstep 9/9\nstep 9/9", 1.0)
        logging.getLogger("hybridrl").warning(HOSTILE)
    output = terminal.getvalue()
    assert "generating" in output and output.count(SPELT_OUT) == 3
    assert "\x1b[2J" not in output and "\x07" not in output and "\nstep 9/9" not in output


def test_an_error_that_quotes_data_stays_text(capsys):
    def fail():
        raise InputError(HOSTILE)

    assert exit_status_of(fail) == 2
    assert SPELT_OUT in capsys.readouterr().err


def test_what_a_worker_prints_stays_text(capsys):
    RayHandle._show(SimpleNamespace(_lines_shown=0), [(1, HOSTILE)])
    assert SPELT_OUT in capsys.readouterr().err


@pytest.mark.parametrize(
    ("value", "said"),
    [(3.5, "score 3.5 (95%: 3.5"), (1, "accuracy 100.0% ("), (0.25, "score 0.25 (")],
)
def test_only_a_share_is_shown_as_an_accuracy(value, said, tiny_model, tmp_path, caplog):
    rows = [{"prompt": letter, "value": value} for letter in "abcd"]
    settings = {
        "reward": f"{ROOT}/tests/outputs/monitoring/provoking.py:fixed",
        "data": {"train": rows[:2], "eval": rows[2:]},
    }
    train(tiny_model(), tmp_path, settings, {"rollout.max_new_tokens": 1, "train.steps": 1})
    assert f"after step 0: {said}" in caplog.text
    assert re.findall(r"  correct (\d+)%", caplog.text) == (["100"] if value == 1 else [])
    assert f", {said.split()[0]}: {value:.3f} -> {value:.3f} (paired" in caplog.text


def test_plain_lines_give_the_time_left(monkeypatch, caplog):
    clock = SimpleNamespace(monotonic=lambda: clock.now, now=0.0)
    monkeypatch.setattr(display, "time", clock)
    caplog.set_level(logging.INFO, "hybridrl")
    shown = Display()
    with shown.activity("generate", 100) as advance:
        for clock.now, done in [(30, 10), (60, 20), (90, 30)]:
            advance(done)
    for clock.now, step in [(100, 1), (220, 2)]:
        shown.step({"step": step, "time/step": 100, "tokens/sampled": 500}, 12)
    assert caplog.messages == [
        "generating: 20%, about 4 min left",
        "step  1/12  100.0 s  5 tokens/s  18 min left",
        "step  2/12  100.0 s  5 tokens/s  20 min left",
    ]


def test_a_huge_reward_takes_few_digits(caplog):
    caplog.set_level(logging.INFO, "hybridrl")
    for reward in (999_999.0, -1.234e200):
        Display().step({"step": 1, "reward/mean": reward, "time/step": 1, "tokens/sampled": 1}, 1)
    assert [x.split("  ")[1] for x in caplog.messages] == ["reward 999999.000", "reward -1.23e+200"]


def test_a_run_ends_with_a_summary_and_a_command_that_works(tiny_model, tmp_path, caplog, capsys):
    settings = {"data.eval": EXAM, "rollout.max_new_tokens": 2}
    run = train(tiny_model(), tmp_path / "a b", settings)
    step = r"step 1/2  reward 0\.\d+ .*length \d  cut off \d+%  grad .* tokens/s  \d+ s left"
    assert re.search(step, caplog.text) and caplog.text.count("a sample, with reward") == 1
    assert f"  expected: {rollouts(run, 1)[0]['answer']}\n" in caplog.text
    summary = caplog.messages[-1]
    assert summary.startswith("Done: 2 steps") and "paired 95%" in summary
    assert "\x1b" not in capsys.readouterr().err
    assert main(shlex.split(summary.rpartition("hybridrl ")[2])) == 0
    assert len(metrics(run)) == 4
