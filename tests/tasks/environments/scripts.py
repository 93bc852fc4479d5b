"""Trajectories with no model: a script says what each turn is."""

import asyncio
import contextlib
import json
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

import cloudpickle
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from hybridrl import Recipe
from hybridrl.core.episode import Episode
from hybridrl.core.prompt import Prompt
from hybridrl.tasks.environments.agent_loop import AgentLoop

TOY = Path(__file__).with_name("toy.py")
WAGES = {
    "environment": {"name": f"{TOY}:Wages", "max_turns": 3},
    "rollout": {"prompts_per_step": 2, "max_new_tokens": 48},
}
QUESTION = [{"role": "user", "content": "What is 6 times 7?"}]


def published(name):
    """A real model's chat template, of which TRL ships copies."""
    if not (trl := find_spec("trl")):
        pytest.skip("needs TRL")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def tokenizer(template=None, ending="<|im_end|>"):
    """A token a byte, and one more for `th`."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("t", "h")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token=ending,
        chat_template=template or published("qwen2_5"),
    )


def hermes(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Game:
    started: ClassVar = []

    def __init__(self, words=None, more_endings=(), data=None, **environment):
        self.tokenizer = words or tokenizer()
        recipe = Recipe.load({"environment": environment, "data": data})
        stop_tokens = [self.tokenizer.eos_token_id, *more_endings]
        # By value, or each fork server would import the test's module, and transformers with it.
        caller = sys.modules[sys._getframe(1).f_globals["__name__"]]
        cloudpickle.register_pickle_by_value(caller)
        try:
            self.agent_loop = AgentLoop(
                recipe.environment, recipe.data, self.tokenizer, stop_tokens
            )
        finally:
            cloudpickle.unregister_pickle_by_value(caller)
        self._runner = None

    def travelled(self):
        self.agent_loop = cloudpickle.loads(cloudpickle.dumps(self.agent_loop))
        return self

    def play(self, *turns, **settings):
        return self.run(self.playing(*turns, **settings))

    def run(self, coroutine):
        with contextlib.closing(coroutine):
            if not self._runner:
                self._runner = asyncio.Runner()
                self.started.append(self)
                self._runner.run(self.agent_loop.start(False))
            return self._runner.run(coroutine)

    def close(self):
        if self._runner:
            with self._runner as runner:
                runner.run(self.agent_loop.close())
            self._runner = None

    async def playing(self, *turns, max_new_tokens=10_000, before_turn=None, seed=7):
        """A turn is text, which gets the ending, or token ids as they are."""
        chat, waiting = self.agent_loop.chat, list(turns)
        (tokens,) = chat.encode([chat.render(QUESTION, "row 1")])
        transcript = Episode.of(tokens)

        async def generate(most):
            assert most > 0
            if before_turn:
                await before_turn()
            turn = waiting.pop(0)
            if isinstance(turn, str):
                turn = self.tokenizer.encode(turn + self.tokenizer.eos_token)
            transcript.add_sampled(turn[:most], [-1.0] * len(turn[:most]), 0)
            return "length" if len(turn) > most else "stop"

        prompt = Prompt(
            QUESTION, "42", {"board": [1, 2]}, tokens=tokens, reasoning_marks=chat.reasoning_marks
        )
        await self.agent_loop.run(prompt, transcript, generate, max_new_tokens, seed)
        assert transcript.loss_mask[-1] == 1
        assert len(transcript.tokens) - len(tokens) <= max_new_tokens
        return transcript

    def text(self, transcript, sampled=(0, 1)):
        pairs = zip(transcript.tokens.tolist(), transcript.loss_mask, strict=True)
        return self.tokenizer.decode([token for token, mask in pairs if mask in sampled])


def contents(episode):
    """Return all that an episode holds, in a form that can be compared."""
    return vars(episode) | {"arrays": {k: v.tolist() for k, v in episode.arrays.items()}}


def results(transcript):
    return [each["content"] for each in transcript.turns if each["role"] == "tool"]
