import ast
import asyncio
import math
import os
import re
from pathlib import Path

import pytest

from hybridrl import Environment, Feedback, InputError, Recipe, RunError
from tests.tasks.environments.scripts import QUESTION, Game, contents, hermes, results


def note(event):
    with open(os.environ["EVENTS"], "a") as file:
        print(repr(event), file=file)


def events():
    return list(map(ast.literal_eval, Path(os.environ["EVENTS"]).read_text().splitlines()))


@pytest.fixture(autouse=True)
def no_events(tmp_path, monkeypatch):
    (tmp_path / "events").touch()
    monkeypatch.setenv("EVENTS", str(tmp_path / "events"))


class Counter(Environment):
    """Pays `wage` for every turn, until the model says stop."""

    def __init__(self, wage=1.0):
        self.wage, self.count = wage, 0

    async def reset(self, row, seed):
        note((dict(row, board=list(row["board"])), seed))
        row["board"].clear()

    def add(self, amount: int) -> int:
        """Count on."""
        self.count += amount
        return self.count

    async def step(self, text):
        return Feedback(None if text == "stop" else f"At {self.count}.", self.wage)

    async def close(self):
        note("closed")


def test_turns_rewards_and_tools_that_share_the_environments_state():
    game = Game(name=Counter, args={"wage": 0.5}, tools="add")
    for _ in range(2):
        transcript = game.play(hermes("add", amount=2) * 2, "hm", "stop")
        assert [(each["role"], each["content"]) for each in transcript.turns[1:]] == [
            *[("tool", "2"), ("tool", "4")],
            *[("assistant", "hm"), ("user", "At 4."), ("assistant", "stop")],
        ]
    ends = [i for i, mask in enumerate(transcript.loss_mask) if mask]
    ends = [i for i in ends if transcript.tokens[i] == game.tokenizer.eos_token_id]
    assert transcript.turn_rewards == {ends[1]: 0.5, ends[2]: 0.5}
    assert (transcript.response, transcript.finish_reason) == ("stop", "stop")
    row = {"board": [1, 2], "prompt": QUESTION, "answer": "42"}
    assert [(row, events()[0][1]), "closed"] * 2 == events()


def test_an_environments_seed_is_not_the_samplers_and_suits_numpy():
    game, given = Game(name=Counter), (7, 8, 2**62)
    for seed in given:
        game.play("stop", seed=seed)
    seeds = {seed for _, seed in events()[::2]}
    assert len(seeds - set(given)) == 3 and max(seeds) < 2**32


@pytest.mark.parametrize("turn", ["on", hermes("add", amount=1)])
def test_the_last_allowed_turn_is_judged_and_gets_no_answer(turn):
    transcript = Game(name=Counter, tools="add", max_turns=3).play(*[turn] * 9)
    assert len(transcript.turns) == 5 and transcript.finish_reason == "length"
    assert transcript.turn_rewards[len(transcript.tokens) - 1] == 1


def test_every_token_limit_is_kept_and_ends_on_a_judged_turn():
    game, turns = Game(name=Counter, tools="add"), (hermes("add", amount=1), "on", "stop")
    whole = game.play(*turns)
    start = whole.loss_mask.argmax()

    async def sweep():
        for limit in range(1, len(whole.tokens) - start + 1):
            cut = await game.playing(*turns, max_new_tokens=limit)
            assert (cut.tokens == whole.tokens[: cut.length]).all()
            assert cut.finish_reason == ("stop" if cut.length == whole.length else "length")
            assert cut.turns[-1]["role"] == "assistant"
            assert len(cut.tokens) - 1 in cut.turn_rewards
        assert contents(cut) == contents(whole)

    game.run(sweep())


def test_waiting_for_the_model_does_not_count_as_the_environments_time():
    async def one() -> int:
        """One."""
        await asyncio.sleep(0)
        return 1

    async def an_hour_passes():
        loop = asyncio.get_running_loop()
        loop.time = lambda earlier=loop.time: earlier() + 3600

    game = Game(name=Counter, tools=[one])
    assert results(game.play(hermes("one"), "on", "stop", before_turn=an_hour_passes)) == ["1"]


async def wait() -> None:
    """For ever."""
    note("waiting")
    await asyncio.Event().wait()


def test_a_cancelled_trajectory_closes_its_environment():
    game = Game(name=Counter, tools=[wait])

    async def abort():
        task = asyncio.create_task(game.playing(hermes("wait"), "stop"))
        while "waiting" not in events() and not task.done():
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and events()[-1] == "closed"

    game.run(abort())


def test_plain_methods_run_off_the_event_loop():
    class Plain(Environment):
        def step(self, text):
            return Feedback(reward=asyncio.run(asyncio.sleep(0, 1)))

    assert list(Game(name=Plain).play("a").turn_rewards.values()) == [1]


class Faulty(Counter):
    def __init__(self, fault):
        self.fault = fault

    async def reset(self, row, seed):
        return {"opens": "Welcome.", "grid": [[1]]}.get(self.fault)

    async def step(self, text):
        return {"tuple": ("a", 1), "nan": Feedback(reward=math.nan)}[self.fault]


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("raises", r"(?s)Faulty.step raised.*test_environment.py.*KeyError: 'raises'"),
        ("tuple", r"must return a hybridrl.Feedback"),
        ("nan", r"a finite number"),
    ],
)
def test_a_faulty_step_fails_its_episode_and_says_why(fault, said):
    status, cause = Game(name=Faulty, args={"fault": fault}).play("a").failure
    assert status == "error" and re.search(said, cause)
    assert events() == ["closed"]


def test_a_first_observation_joins_the_prompts_last_message_and_counts_towards_the_limit():
    game = Game(name=Faulty, args={"fault": "opens"})
    episode = game.play("abcdef", max_new_tokens=len("\n\nWelcome.abc"))
    assert game.text(episode).endswith("7?\n\nWelcome.<|im_end|>\n<|im_start|>assistant\nabc")
    assert game.text(episode, sampled=[1]) == "abc"
    assert episode.turns[0] == {"role": "user", "content": "Welcome."}
    assert "first observation has 10 tokens" in game.play("a", max_new_tokens=10).failure[1]


def test_a_reset_that_returns_anything_else_stops_the_run():
    with pytest.raises(RunError, match=r"reset returned \[\[1]]. It must return None, or"):
        Game(name=Faulty, args={"fault": "grid"}).play("a")
    assert events() == ["closed"]


@pytest.mark.parametrize("method", ["reset", "step", "close"])
def test_a_method_that_hangs_ends_only_its_trajectory(method):
    async def hang(self, *_):
        await asyncio.sleep(60)

    transcript = Game(name=type("Slow", (Counter,), {method: hang}), timeout_s=0.5).play("stop")
    status, cause = transcript.failure
    assert (
        status == "timeout" and f"Slow.{method} took more than environment.timeout_s=0.5" in cause
    )
    assert "in hang\n    await asyncio.sleep(60)" in cause
    assert ("closed" in events()) == (method != "close")


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"name": "pathlib:Path"}, "must be a subclass of hybridrl.Environment"),
        ({"name": Counter, "args": {"pay": 1}}, "unexpected keyword argument 'pay'"),
        ({"tools": "calculator", "args": {"pay": 1}}, "Set environment.name"),
        ({"max_turns": 2}, "max_turns needs environment.tools or environment.name"),
    ],
)
def test_bad_settings_are_refused(settings, said):
    with pytest.raises(InputError, match=re.escape(said)):
        Game(**settings)


def test_a_recipe_names_a_class_that_it_was_given():
    values = Recipe.load({"environment.name": Counter}).model_dump(mode="json")
    assert values["environment"]["name"].endswith("test_environment:Counter")
