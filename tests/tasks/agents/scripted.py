"""The real endpoint with no model behind it: a script says what each reply is."""

import asyncio
import contextlib
import threading

import anthropic
import openai

from hybridrl import Episode, Recipe
from hybridrl.tasks.agents.encoding import AgentChat
from hybridrl.tasks.agents.history import CallHistory
from hybridrl.tasks.agents.server import AgentServer
from hybridrl.tasks.agents.session import AgentSession, CallLimits
from tests.vocabularies import stand_in

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}
TOOL = {"name": "look", "description": "Look it up.", "parameters": PARAMETERS}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


class Scripted(contextlib.ExitStack):
    """Each reply is sampled a character at a time, which is not how `th` would be encoded."""

    def __init__(self, *script, template="qwen3", context=4000, calls=20, wait_s=0, **data):
        super().__init__()
        self.script, self.wait_s, self.sampled = list(script), wait_s, []
        self.holds_replies = False
        self.words, stops = stand_in(template)
        recipe = Recipe.load({"data": data})
        self.chat = AgentChat(self.words, recipe.data, recipe.environment, stops, len(self.words))
        self.chat.context_tokens, self.episode = context, Episode.of([1])
        self._limits, self._loop = CallLimits(context, 2000, calls), asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever)
        thread.start()
        self.callback(self._loop.close)
        self.callback(thread.join)
        self.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        self.server = AgentServer("tiny", context)
        self.run(self.server.start())
        self.callback(lambda: self.run(self.server.close()))
        self.access = self.another(self.episode)
        url, key = self.access.url, self.access.key
        self.openai = self.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key=key))
        self.anthropic = self.enter_context(anthropic.Anthropic(base_url=url, api_key=key))

    def another(self, episode):
        async def session():
            history = CallHistory(self.chat, episode, self._limits.context_tokens)
            return AgentSession(history, episode, self._generate, self._limits, 7)

        made = self.run(session())
        self.callback(lambda: self.run(made.close()))
        return self.enter_context(self.server.serving(made))

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(30)

    def ask(self, messages, **settings):
        return self.openai.chat.completions.create(model="any", messages=messages, **settings)

    def texts(self):
        """The episode's branches."""
        return [self.words.decode(self.episode.tokens[x].tolist()) for x in self.episode.branches()]

    def assert_exact(self):
        """Every sampled token is in the tree once, after the very ids that it followed."""
        episode, found = self.episode, []
        for place in episode.loss_mask.nonzero()[0]:
            found.append(episode.tokens[episode.path_to(place)].tolist())
        wanted = [x + y[:n] for x, y in self.sampled for n in range(1, len(y) + 1)]
        assert sorted(found) == sorted(wanted)

    async def _generate(self, limit, turn):
        said = self.script.pop(0)
        if isinstance(said, str):
            said = self.words.encode(said + self.words.eos_token)
        both, each = self.words.encode("th"), self.words.encode("t") + self.words.encode("h")
        tokens = [x for token in said for x in (each if [token] == both else [token])]
        for end in range(1, len(tokens) if turn.stop_strings else 0):
            if any(x in self.words.decode(tokens[:end]) for x in turn.stop_strings):
                tokens = tokens[:end]
                break
        while self.holds_replies:
            await asyncio.sleep(0.01)
        await asyncio.sleep(self.wait_s)
        self.sampled.append((turn.episode.tokens.tolist(), tokens[:limit]))
        turn.episode.add_sampled(tokens[:limit], [-1.0] * len(tokens[:limit]), 0)
        return "length" if len(tokens) > limit else "stop"
