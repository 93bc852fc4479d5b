"""Recognises the calls that continue earlier ones, and grows the episode's tree of tokens.

A call continues a reply if its messages are those of that reply's call, then the reply, then any
others. Its prompt is then the ids that were read and sampled, and only the others are encoded.
Any other call is encoded whole, and forks from the tree where its ids first differ.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hybridrl.core.episode import Episode
from hybridrl.core.errors import InputError
from hybridrl.core.images import ImageSpan, as_inputs, keyed
from hybridrl.core.routes import ROUTES, copy_routes
from hybridrl.core.sampling import Ending, Turn
from hybridrl.tasks.agents.calls import Call, Refusal, Reply, assistant_message
from hybridrl.tasks.agents.encoding import AgentChat, TooLong
from hybridrl.tasks.data.image_parts import images_in
from hybridrl.tasks.data.messages import Message, canonical

_SHOWN_TOKENS = 12


@dataclass(frozen=True)
class _SampledReply:
    end: int
    """The place of its last token in the episode."""
    reply: Reply
    text: str
    reasoning: str
    """Like `text`, it includes any opening that the call gave."""

    def is_cut_at(self, opening: str) -> bool:
        return self.reply.ending == "length" and self.text.endswith(opening)


@dataclass(frozen=True)
class CallPrompt:
    call: Call
    chat: AgentChat
    messages: list[Message]
    keys: list[int]
    """Entry i stands for the tools and the first i messages."""
    tokens: np.ndarray
    length: int
    """It is an estimate, and `tokens` is empty, if the text is far too long to be encoded."""
    parent: _SampledReply | None = None
    inherited: int = 0
    """The number of first tokens that lead to the end of `parent`."""
    images: Sequence[ImageSpan] = ()

    @functools.cached_property
    def keyed_tokens(self) -> np.ndarray:
        return keyed(self.tokens, self.images)

    def as_episode(self) -> Episode:
        """Make a chain to sample on. The engine has already routed all but the parent's last."""
        routed = {max(0, self.inherited - 1): np.empty(0)}
        return Episode.of(self.tokens, model_inputs={ROUTES: routed} | as_inputs(self.images))


class CallHistory:
    def __init__(self, chat: AgentChat, episode: Episode, most_tokens: int) -> None:
        self._chat, self._episode, self._most_tokens = chat, episode, most_tokens
        self._replies: dict[int, list[_SampledReply]] = defaultdict(list)
        """By the key of the conversation that each ends."""
        self._texts: dict[object, str] = {}
        """Each reply as it was sampled, by what a client sees of it."""
        self._ends: list[int] = []
        self._last: tuple[CallPrompt, str] | None = None

    def prompt_of(self, call: Call) -> CallPrompt:
        """Encode a call, or raise Refusal."""
        try:
            images_in(call.messages, call.images)  # A mark that was only typed may be of any size.
            prompt = self._encoded(call)
            if not len(prompt.tokens):
                return prompt
            spans = prompt.chat.spans(prompt.tokens, prompt.messages, call.images, "messages")
        except InputError as error:
            raise Refusal(str(error), param="messages") from None
        return replace(prompt, images=spans)

    def _encoded(self, call: Call) -> CallPrompt:
        chat, messages = self._chat.for_call(call), _with_results_in_order(call.messages)
        keys = [hash(json.dumps([call.tools, call.template_args], sort_keys=True))]
        for message in messages:
            keys.append(hash((keys[-1], self._essence(message))))
        try:
            if len(messages) > self._most_tokens:
                raise TooLong(len(messages))
            for count in range(len(messages), 0, -1):
                if not (parent := self._sampled_as(keys[count], messages[count - 1])):
                    continue
                is_opening = call.has_opening and count == len(messages)
                if is_opening and not parent.is_cut_at(messages[-1]["content"]):
                    continue
                before = self._episode.tokens[self._episode.path_to(parent.end)]
                new = chat.after_reply(int(before[-1]), messages[count - 1 :], call.has_opening)
                if new is None:
                    break
                tokens = np.concatenate([before, np.array(new, np.int32)])
                return CallPrompt(
                    call, chat, messages, keys, tokens, len(tokens), parent, len(before)
                )
            tokens = np.array(chat.whole(messages, call.has_opening), np.int32)
        except TooLong as error:
            return CallPrompt(call, chat, messages, keys, np.empty(0, np.int32), error.tokens)
        return CallPrompt(call, chat, messages, keys, tokens, len(tokens))

    def add(self, prompt: CallPrompt, turn: Turn, ending: Ending) -> Reply:
        """Add a sampled turn to the tree, and remember the forms in which it may come back."""
        episode, chain, length = self._episode, turn.episode, prompt.length
        if not self._ends:
            episode.restart([])
        place, reused = self._longest_match(prompt)
        record = self._record(prompt, place, reused)
        if reused < length:
            episode.add_observed(prompt.tokens[reused:], place)
            place = episode.length - 1
        sampled = {name: each[length:] for name, each in chain.arrays.items()}
        episode.add_tokens(sampled, place)
        self._ends.append(episode.length - 1)
        path = episode.path_to(episode.length - 1)
        copy_routes(chain, episode, path)
        episode.add_images(span.at(path) for span in prompt.images)
        opening = prompt.messages[-1]["content"] if prompt.call.has_opening else ""
        reply, text = prompt.chat.read(prompt.call, prompt.tokens, sampled["tokens"], ending, turn)
        thought, said = self._chat.split(opening)
        reasoning = self._chat.split(opening + text)[0] if thought else reply.reasoning
        known = _SampledReply(episode.length - 1, reply, opening + text, reasoning)
        for content in {reply.content, reply.content + (reply.stop_string or "")}:
            essence = self._essence(assistant_message(said + content, None, reply.tool_calls))
            self._replies[hash((prompt.keys[-1 - prompt.call.has_opening], essence))].append(known)
            self._texts[essence] = known.text
        episode.calls.append(record | {"text": text, "tokens": reply.sampled_tokens})
        self._last = prompt, text
        return reply

    def last_reply(self) -> tuple[str, np.ndarray]:
        """Return the text of the last reply with any opening, and the tokens that it followed."""
        assert self._last
        prompt, text = self._last
        if prompt.call.has_opening:
            text = prompt.messages[-1]["content"] + text
        return text, prompt.tokens

    def last_conversation(self) -> list[Message]:
        """Return the last call's messages from the model's first on, and then its reply."""
        assert self._last
        prompt, text = self._last
        messages, turns = list(prompt.messages), list[Message]()
        opening = messages.pop()["content"] if prompt.call.has_opening else ""
        for message in messages:
            sampled = self._texts.get(self._essence(message))
            if turns or sampled is not None:
                kept = {key: message[key] for key in ("role", "name") if key in message}
                turns.append(kept | {"content": sampled or message["content"]})
        return [*turns, {"role": "assistant", "content": opening + text}]

    def _essence(self, message: Message) -> tuple[str, ...]:
        """Return what stays of a message when a client parses it and writes it again."""
        if message["role"] != "assistant":
            return message["role"], message["content"]
        made = (canonical(each["function"]) for each in message.get("tool_calls", ()))
        content = self._chat.split(message["content"])[1].strip()
        return "assistant", content, *map(json.dumps, made)

    def _sampled_as(self, key: int, message: Message) -> _SampledReply | None:
        """Among replies that look alike, go by the reasoning and the ids, and then by recency."""
        if not (known := self._replies.get(key)):
            return None
        inline = self._chat.split(message["content"])[0]
        given = {inline, message.get("reasoning_content", "").strip()}
        ids = [each["id"] for each in message.get("tool_calls", ())]
        alike = [x for x in known if given <= {"", x.reasoning}]
        same_ids = [x for x in alike if [each["id"] for each in x.reply.tool_calls] == ids]
        return next(reversed(same_ids or alike), None)

    def _longest_match(self, prompt: CallPrompt) -> tuple[int, int]:
        """Return the place of the prompt's last token that the tree has, and their number."""
        tokens, parents = keyed(self._episode.tokens, self._episode.images), self._episode.parents
        wanted = prompt.keyed_tokens
        place, count = prompt.parent.end if prompt.parent else -1, prompt.inherited
        follows = parents == np.arange(-1, len(parents) - 1)

        def run_from(start: int) -> int:
            size = min(len(tokens) - start, prompt.length - count)
            same = tokens[start : start + size] == wanted[count : count + size]
            same[1:] &= follows[start + 1 : start + size]
            return size if same.all() else int(same.argmin())

        while count < prompt.length:
            starts = np.flatnonzero((parents == place) & (tokens == wanted[count]))
            if not len(starts):
                break
            size, start = max((run_from(each), each) for each in starts.tolist())
            place, count = start + size - 1, count + size
        return place, count

    def _record(self, prompt: CallPrompt, place: int, reused: int) -> dict[str, Any]:
        """Describe a call for the log, as `Episode.calls` says."""
        episode, messages = self._episode, prompt.messages
        said = (n for n, each in enumerate(messages, 1) if each["role"] == "assistant")
        new = messages[max(said, default=0) :]
        record: dict[str, Any] = {
            "after": int(np.searchsorted(self._ends, place)) if reused else None,
            "prompt_tokens": prompt.length,
            "reused": reused,
            "messages": [{k: x[k] for k in ("role", "name", "content") if k in x} for x in new],
        }
        if self._ends and not prompt.parent and reused < prompt.length:
            # The tokens that an earlier call has where this one has others.
            onward = np.flatnonzero(episode.parents == place)[-1:].tolist()
            theirs = episode.tokens[onward[0] :] if onward else episode.tokens[:0]
            ours = prompt.tokens[max(0, reused - _SHOWN_TOKENS) : reused], prompt.tokens[reused:]
            parts = (ours[0], theirs[:_SHOWN_TOKENS], ours[1][:_SHOWN_TOKENS])
            record["parting"] = [self._chat.decode(each) for each in parts]
        return record


def _with_results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Name each tool's result, and order it as its call. Most templates show no ids."""
    ordered: list[Message] = []
    made: dict[str, tuple[int, str]] = {}
    results: list[tuple[int, Message]] = []
    for message in [*messages, {"role": "end"}]:
        if message["role"] == "tool":
            number, name = made.get(message["tool_call_id"], (len(made), ""))
            results.append((number, message | {"name": name}))
            continue
        ordered += [each for _, each in sorted(results, key=lambda pair: pair[0])] + [message]
        calls = enumerate(message.get("tool_calls", ()))
        made, results = {x["id"]: (n, x["function"]["name"]) for n, x in calls}, []
    return ordered[:-1]
