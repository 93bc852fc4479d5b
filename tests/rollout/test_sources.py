"""What every batch source must do. A new kind adds itself to the fixture `start`."""

import json

import numpy as np
import pytest

from hybridrl import InputError
from hybridrl.algorithms.supervised import PairObjective, sigmoid
from hybridrl.core.prompt import EncodedReply, Prompt
from hybridrl.core.run_files import json_line
from hybridrl.outputs.monitoring.display import Display
from hybridrl.outputs.monitoring.rollout_log import file_of, lines_of
from hybridrl.rollout.dataset import DatasetSource
from hybridrl.rollout.replay import Replay
from hybridrl.rollout.source import BatchSource, Position
from hybridrl.tasks.data import Prompts
from hybridrl.tasks.data.stream import PromptStream
from tests.rollout.stand_ins import Cluster, prompts_of

STEPS, PER_STEP = 4, 3
SCHEDULES = {
    "colocated": {},
    "stale": {"staleness": 2},
    "dedicated": {"staleness": 2, "dedicated": True},
}


class Rows(list):
    epoch_size, at_most_an_epoch = STEPS * PER_STEP, PromptStream.at_most_an_epoch


@pytest.fixture(params=[*SCHEDULES, "replay", "data set"])
def start(request, tmp_path):
    """Give a function that starts a connected source at a position."""

    def rollouts(position=Position()):  # noqa: B008
        schedule = SCHEDULES.get(request.param, {})
        cluster = Cluster(STEPS, per_step=PER_STEP, start=position, **schedule)
        cluster.weights = 0
        return cluster.rollouts

    def replay(position=None):
        (source := Replay(tmp_path)).connect(None, {})
        return source

    def data_set(position=Position()):  # noqa: B008
        def pair(index):
            sides = (np.array([index, last]) for last in (1, 2))
            return [EncodedReply([{"content": ""}], x, np.array([False, True])) for x in sides]

        rows = Rows(Prompt([], replies=pair(index)) for index in range(STEPS * PER_STEP))
        sizes, objective = (PER_STEP, STEPS, position), PairObjective(sigmoid)
        source = DatasetSource(Prompts(rows, {}, {}), *sizes, objective, None, None, Display(False))
        source.connect(None, {})
        return source

    if request.param != "replay":
        return data_set if request.param == "data set" else rollouts
    logged = rollouts()
    for step in range(1, STEPS + 1):
        file_of(tmp_path, step).write_text("".join(lines_of(take(logged, step))))
    return replay


def take(source, step):
    source.begin_step(step)
    source.publish()
    return source.next_batch()


def prompts_in(source, steps):
    return [index for step in steps for index in prompts_of(take(source, step))]


def test_it_has_every_member_of_the_protocol(start):
    source, names = start(), [*vars(BatchSource), *BatchSource.__annotations__]
    assert not [name for name in names if not (name.startswith("_") or hasattr(source, name))]


def test_a_batch_holds_whole_groups_of_episodes_that_can_be_trained_on(start):
    batch = take(start(), 1)
    assert batch["group"].tolist() == [0, 0, 1, 1, 2, 2]
    assert all(mask.any() and not mask[0] for mask in batch.split("loss_mask"))
    assert len(list(lines_of(batch))) == len(batch)


def test_publish_is_optional(start):
    source = start()
    source.begin_step(1)
    assert len(source.next_batch()) == len(take(start(), 1))


@pytest.mark.parametrize("stop", range(1, STEPS))
def test_a_start_at_its_position_neither_loses_nor_repeats_a_prompt(start, stop):
    source = start()
    trained = prompts_in(source, range(1, stop + 1))
    consumed, owed, steering = json.loads(json.dumps(source.position))
    trained += prompts_in(
        start(Position(consumed, tuple(owed), steering)), range(stop + 1, STEPS + 1)
    )
    assert sorted(trained) == list(range(STEPS * PER_STEP))


def test_its_metrics_keep_the_updates_and_describe_the_batch(start):
    source = start()
    batch = take(source, 1)
    metrics = json.loads(json_line(source.metrics(batch, {"loss": 0.25})))
    assert metrics["loss"] == 0.25
    assert metrics["response/length"] == pytest.approx(batch["loss_mask"].sum() / len(batch))
    if not isinstance(source, DatasetSource):
        assert metrics["tokens/sampled"] == batch["loss_mask"].sum()


def test_an_evaluation_takes_no_training_prompt(start):
    source = start()
    trained, position = prompts_in(source, [1]), source.position
    for name, batch, figures in source.evaluate(1):
        assert name and len(list(lines_of(batch))) and json_line(figures)
    assert source.position == position
    trained += prompts_in(source, range(2, STEPS + 1))
    assert sorted(trained) == list(range(STEPS * PER_STEP))


def test_it_samples_for_a_loop_or_says_that_it_cannot(start):
    source = start()
    source.begin_step(1)
    try:
        prompts = source.next_prompts()
    except InputError:
        with pytest.raises(InputError, match=r"next_batch\(\)"):
            source.sample([])
    else:
        assert source.sample(prompts, samples=1)["group"].tolist() == [0, 1, 2]
        assert source.position == Position(PER_STEP)


@pytest.mark.parametrize("steps", [0, 1])
def test_it_gives_up_its_devices_at_any_time_and_closes_more_than_once(start, steps):
    source = start()
    prompts_in(source, range(1, steps + 1))
    position = source.position
    source.release_devices()
    source.close()
    assert source.position == position
