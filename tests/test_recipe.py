"""How a recipe's layers override each other."""

import pytest

from hybridrl import InputError, Recipe

PLAIN = {"data": {"train": "a.jsonl", "eval": "b.jsonl"}, "reward": "gsm8k"}
AMENDED = {
    "data.train": {"path": "a.jsonl", "count": 100},
    "data.eval": {"path": "b.jsonl", "weight": 3},
    "reward": {"name": "gsm8k", "weight": 2},
}
KEYS = ["data.train.count=100", "data.eval.weight=3", "reward.weight=2"]
SECTIONS = {"data": {"train": {"count": 100}, "eval": {"weight": 3}}, "reward": {"weight": 2}}


def stored(*layers):
    return Recipe.load(*layers).model_dump(mode="json")


@pytest.mark.parametrize("settings", [KEYS, SECTIONS])
def test_settings_add_to_the_only_source_or_reward(settings):
    for layers in ((PLAIN, settings), (stored(PLAIN), settings), (settings, PLAIN)):
        assert Recipe.load(*layers) == Recipe.load(AMENDED)


def test_a_dotted_path_keeps_the_other_settings_and_a_whole_source_does_not():
    for override, count in (
        ("data.train.path=c.csv", 100),
        ("data.train=c.csv", None),
        ("data.train={path: c.csv}", None),
    ):
        (source,) = Recipe.load(stored(AMENDED), [override]).data.train
        assert (source.path, source.count) == ("c.csv", count)


def test_rows_from_python_take_settings_too():
    rows = [{"prompt": "a"}, {"prompt": "b"}]
    (source,) = Recipe.load({"data.train": rows}, ["data.train.count=1"]).data.train
    assert (source.rows, source.count) == (rows, 1)


def test_a_setting_for_one_of_several_items_is_refused():
    with pytest.raises(InputError, match=r"reward is a list of 2.*whole list"):
        Recipe.load(["reward=[gsm8k, format]", "reward.weight=2"])


def test_the_later_of_steps_and_epochs_sets_the_length():
    by_epochs = stored(stored({"train.steps": 7}), ["train.epochs=2"])
    assert Recipe.load(by_epochs).train.epochs == 2
    train = Recipe.load(by_epochs, ["train.steps=9"]).train
    assert (train.steps, train.epochs) == (9, None)
    assert Recipe.load({"train.steps": 7}, ["train.epochs=null"]).train.steps == 7
    with pytest.raises(InputError, match="both set the length"):
        Recipe.load(by_epochs, ["train.steps=9", "train.epochs=3"])
