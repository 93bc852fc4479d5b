"""The tokens and loss masks of a row's replies, and their lengths."""

import logging
from dataclasses import replace

import numpy as np

from hybridrl.core.episode import branches_of
from hybridrl.core.images import keyed
from hybridrl.core.prompt import EncodedReply, Prompt
from hybridrl.tasks.data.loss_mask import ReplyEncoder
from hybridrl.tasks.data.messages import Message, continued
from hybridrl.tasks.data.replies import last_turn
from hybridrl.tasks.data.row import Row
from hybridrl.tasks.data.screening import EQUAL, UNTRAINED, Flaw, ReplyRules
from hybridrl.tasks.data.templates import REASONING_FIELDS, ChatEncoder

log = logging.getLogger("hybridrl")

_MOST_TOKENS = 1 << 20
"""The limit for a model that declares no context."""
_FOREIGN = Flaw(
    "were logged with another vocabulary",
    "Episodes with tools, an environment or an agent are trained as their tokens. Use a model with "
    "the run's tokenizer, or write the episodes as chats.",
    is_rare=True,
)


class RowEncoder:
    """Encodes each of a row's replies as the objective needs it."""

    def __init__(self, encoder: ChatEncoder, rules: ReplyRules) -> None:
        self._encoder, self._tokenizer, self._objective = (
            encoder,
            encoder.tokenizer,
            rules.objective,
        )
        self._replies, self._has_warned = ReplyEncoder(encoder), False
        self.max_tokens = rules.max_row_tokens or _MOST_TOKENS
        self.too_long = Flaw(
            f"are longer than data.max_row_tokens={self.max_tokens}",
            "Raise it, up to the model's context, or shorten the rows.",
        )

    @property
    def end_tokens(self) -> frozenset[int]:
        return frozenset(self._replies.end_tokens)

    def encode(self, prompt: Prompt, tokens: list[int], row: Row) -> list[EncodedReply] | Flaw:
        """Return the row's replies, or why they cannot be used. `tokens` are the prompt's."""
        dialogue, where = row.dialogue, row.where
        assert dialogue
        if dialogue.logged and dialogue.replies:
            if dialogue.keeps_tokens:
                if not self._has_vocabulary_of(dialogue.logged):
                    return _FOREIGN
                return self._flaw_of(dialogue.logged) or [dialogue.logged]
            self._compare_prompts(tokens, dialogue.logged, where)
        replies = []
        for messages in dialogue.replies:
            # A template may leave earlier reasoning out of the prompt, which was measured.
            parts = [messages, *([x] for x in prompt.messages if dialogue.whole_chat)]
            for text in map(_all_text, parts):
                if self._encoder.estimate_if_too_long(text, self.max_tokens, where):
                    return self.too_long
            reply = self._encoded(prompt, messages, dialogue.whole_chat, where)
            if known := row.images_by_mark:
                chat = [*prompt.messages, *messages]
                spans = self._encoder.spans(reply.tokens, chat, known, where, branches_in(reply))
                reply = replace(reply, images=spans)
            replies.append(reply)
            if flaw := self._flaw_of(replies[-1]):
                return flaw
        sides = [keyed(each.tokens, each.images) for each in replies]
        return EQUAL if len(sides) == 2 and np.array_equal(sides[0], sides[1]) else replies

    def _encoded(
        self, prompt: Prompt, reply: list[Message], whole_chat: bool, where: str
    ) -> EncodedReply:
        before, args = prompt.messages, prompt.template_args
        if self._objective == "sft":
            return self._replies.trained(before, reply, where, args, whole_chat)
        if self._objective == "reward_model":
            return self._replies.scored(before, reply, where, args)
        last = last_turn(reply)
        if earlier := reply[: -len(last)]:
            before = continued(before, earlier)
        return replace(self._replies.trained(before, last, where, args, False), messages=reply)

    def _flaw_of(self, reply: EncodedReply) -> Flaw | None:
        if longest_branch(reply) > self.max_tokens:
            return self.too_long
        return None if reply.loss_mask.any() else UNTRAINED

    def _has_vocabulary_of(self, logged: EncodedReply) -> bool:
        """Tell whether the tokens that were sampled last spell the logged reply, for this model."""
        if logged.tokens.max() >= len(self._tokenizer):
            return False
        last = logged.tokens[np.flatnonzero(~logged.loss_mask)[-1] + 1 :].tolist()
        texts = logged.messages[-1]["content"], *map(self._tokenizer.decode, (last, last[:-1]))
        said, sampled, unended = ("".join(text.split()) for text in texts)
        # A reply may lack a stop string, or start with an opening that the prompt gave.
        return said in sampled or bool(unended and said.endswith(unended))

    def _compare_prompts(self, tokens: list[int], logged: EncodedReply, where: str) -> None:
        shown = logged.tokens[: logged.loss_mask.argmax()].tolist()
        if not self._has_warned and shown != tokens:
            self._has_warned = True
            log.warning(
                f"{where}: the run showed this prompt as other tokens than it is trained with. "
                "That is as expected for another model, template or system prompt. A log does not "
                "hold a row's tools or template arguments: set them in data.chat_template_args."
            )


def branches_in(reply: EncodedReply) -> list[np.ndarray]:
    """Return the places of each branch's tokens."""
    return [np.arange(len(reply.tokens))] if reply.parents is None else branches_of(reply.parents)


def longest_branch(reply: EncodedReply) -> int:
    return len(reply.tokens) if reply.parents is None else max(map(len, branches_in(reply)))


def _all_text(messages: list[Message]) -> str:
    """Join the texts that a template writes, where reasoning may go by several names."""
    names = ("content", "tool_calls", *REASONING_FIELDS)
    return "".join(
        text for x in messages for text in dict.fromkeys(str(x.get(k, "")) for k in names)
    )
