"""A time left is given where work can be counted, and nowhere else."""

import io
import logging
import re
import sys
import time
from types import SimpleNamespace

import pytest

import hybridrl
from hybridrl.outputs.monitoring import display
from hybridrl.outputs.monitoring.display import Display
from tests.runs import train, wait_until


@pytest.fixture
def clock(monkeypatch, caplog):
    clock = SimpleNamespace(monotonic=lambda: clock.now, now=0.0)
    monkeypatch.setattr(display, "time", clock)
    monkeypatch.setattr(display, "_LOOK_EVERY_S", 0.001)
    caplog.set_level(logging.INFO, "hybridrl")
    return clock


def test_the_time_left_comes_from_the_rate_at_which_weights_are_read(clock, caplog):
    course = [(60, 1), (100, 0.1), (160, 0.3), (161, 0), (162, 0), (222, 0.75)]

    def weights_read():
        clock.now, share = course.pop(0) if course else (clock.now, 0.75)
        return share

    with Display().loading(weights_read):
        wait_until(lambda: len(caplog.messages) == 3, 10)
    assert caplog.messages == [
        "loading the models: 60 s so far",
        "reading the weights: 30%, about 4 min left",
        "reading the weights: 75%, about 20 s left",
    ]


def test_a_terminal_gets_a_bar_for_the_weights(clock, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with Display().loading(lambda: 0.4):
        wait_until(lambda: re.search("reading the weights.*40%", terminal.getvalue()), 10)


@pytest.mark.slow
def test_the_driver_hears_how_far_a_worker_has_read(tiny_model, tmp_path, monkeypatch, caplog):
    class OnASlowDisk(hybridrl.PolicyWorker):
        def __init__(self, *args):
            from hybridrl.backends.hf import meta_model

            weights = meta_model.lazy_weights
            meta_model.lazy_weights = lambda at: (time.sleep(0.4) or each for each in weights(at))
            super().__init__(*args)

    monkeypatch.setattr(display, "_PLAIN_LINE_EVERY_S", 0)
    settings = {"cluster.devices": 1, "roles.policy.worker": OnASlowDisk, "train.steps": 1}
    train(tiny_model(), tmp_path, settings, {"rollout.max_new_tokens": 1})
    shares = [int(x) for x in re.findall(r"reading the weights: (\d+)%, about", caplog.text)]
    assert len(set(shares)) > 2 and shares == sorted(shares)
