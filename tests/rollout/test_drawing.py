"""Pass rates, and the prompts that are drawn by them, without a model."""

import json
from collections import Counter

import numpy as np
import pytest

from hybridrl.core.config.curriculum import CurriculumSettings
from hybridrl.core.config.data import DataSettings
from hybridrl.core.errors import InputError
from hybridrl.rollout.drawing import Drawer
from hybridrl.rollout.hook import AllRows
from hybridrl.rollout.pass_rates import PassRates
from hybridrl.tasks.data import load_prompts
from hybridrl.tasks.data.made_rows import as_stored
from tests.tiny import tokenizer


def loaded(*sources):
    """Each source has 30 rows."""
    rows = [{"prompt": " ".join(str(number))} for number in range(30)]
    train = [{"name": f"s{n}", "rows": rows, **own} for n, own in enumerate(sources)]
    return load_prompts(DataSettings(train=train), tokenizer(), 0)


def drawer_of(stream, rates, consumed=0, **settings):
    table = PassRates(stream.size)
    for number, rate in enumerate(rates):
        table.add(number, rate)
    return Drawer(CurriculumSettings(**settings), stream, table, consumed, None)


def test_the_latest_group_counts_half():
    rates = PassRates(2)
    for rate in (0.0, 1.0, 0.25):
        rates.add(1, rate)
    assert (rates.of(0), rates.of(1)) == (None, 0.375)


def test_a_million_pass_rates_are_saved_exactly_and_small():
    draw, rates = np.random.default_rng(0), PassRates(10**6)
    rates.table["groups"][:] = 2
    rates.table["passed"][:] = draw.integers(17, size=10**6) / 8
    rates.table["rate"][:] = rates.table["passed"] / 2
    rates.end_streaks(rates.seen)
    packed = rates.saved()["packed"]
    for number in draw.integers(10**6, size=512).tolist():
        rates.add(number, 1.0)
    saved = rates.saved()
    assert saved["packed"] is packed and len(packed) < 4e6 and len(saved["since"]) < 1e4
    again = PassRates(10**6, json.loads(json.dumps(saved)))
    assert all(np.array_equal(again.table[name], own) for name, own in rates.table.items())
    assert again.saved() == saved


def test_a_prompt_is_drawn_less_often_the_easier_it_is():
    rates = [0.5] * 6 + [0.875] * 6 + [1.0] * 12 + [0.0] * 3
    drawer = drawer_of(loaded({}).train, rates, by_difficulty=True)
    counts = np.bincount([drawer.draw(1) for _ in range(12_000)])
    kinds = [kind.mean() / counts[0] for kind in np.split(counts, [6, 12, 24, 27])]
    assert kinds == pytest.approx([1, 0.4375, 0.02, 1, 1], abs=0.02)
    assert kinds[2] > 0.01


@pytest.mark.parametrize(("weights", "share"), [(({}, {}), 0.25), (({"weight": 1}, {}), 0.5)])
def test_a_source_keeps_its_share_only_if_it_has_a_weight(weights, share):
    drawer = drawer_of(loaded(*weights).train, [1.0] * 20, retire_after=1)
    drawn = [drawer.draw(1) for _ in range(120)]
    assert min(drawn) == 20 and sum(number < 30 for number in drawn) == share * 120


def test_when_all_are_retired_all_come_back(caplog):
    drawer = drawer_of(loaded({}).train, [1.0] * 30, retire_after=1)
    assert drawer.retired.all()
    assert sorted(drawer.draw(5) for _ in range(30)) == list(range(30))
    assert caplog.text.count("Step 5: every prompt that could be drawn is retired") == 1


def test_a_branch_that_starts_to_steer_goes_on_with_the_epoch():
    stream = loaded({}, {"count": 20}).train
    drawer = drawer_of(stream, [], consumed=15, by_difficulty=True)
    epoch = [*map(stream.number_at, range(15)), *(drawer.draw(1) for _ in range(35))]
    assert Counter(epoch) == Counter(stream.numbers().tolist())


def test_a_made_row_says_whose_reward_it_takes():
    read = loaded({"reward": "math"}, {"reward": "gsm8k"}).read_row
    rest = "the hook", 99, lambda _: None
    prompt = read({"prompt": "a b", "data_source": "s1"}, *rest)
    assert (prompt.reward, prompt.source) == ("gsm8k", "s1")
    assert tokenizer().decode(prompt.tokens) == "<s> user a b </s> assistant"
    with pytest.raises(InputError, match="in a column `data_source`: s0, s1"):
        read({"prompt": "a b"}, *rest)


def test_a_row_that_is_shown_makes_the_same_prompt_again():
    prompts = loaded({})
    row = AllRows(prompts.train, PassRates(30))[12]
    again = prompts.read_row(as_stored(row, "the hook"), "the hook", 99, lambda _: None)
    assert again.tokens == prompts.train.numbered(12).tokens
