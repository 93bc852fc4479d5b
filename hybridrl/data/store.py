"""The prompts of one source, packed into a few flat buffers."""

import hashlib
import json
import pickle
from array import array

from hybridrl.prompt import Prompt

_CANONICAL = json.JSONEncoder(sort_keys=True, default=str)


class PromptStore:
    """A prompt costs its text and four bytes a token, a fraction of what its objects would."""

    def __init__(self) -> None:
        self._tokens, self._token_ends = array("I"), array("Q", [0])
        self._records, self._record_ends = bytearray(), array("Q", [0])
        self._labels: dict[tuple[str, str | None], int] = {}
        self._content = hashlib.sha256()
        self.lengths = array("I")
        self.labels = array("I")
        """For each prompt, a number that stands for its source and reward."""
        self.identities = array("Q")
        """For each prompt, a hash of its tokens, which its repeats share."""

    def append(self, prompt: Prompt, tokens: list[int], opens_reasoning: bool) -> None:
        packed = array("I", tokens)
        identity = hashlib.blake2b(packed, digest_size=8).digest()
        content = (prompt.messages, prompt.answer, prompt.columns)
        self._tokens += packed
        self._token_ends.append(len(self._tokens))
        self._records += pickle.dumps((*content, prompt.source, prompt.reward, opens_reasoning))
        self._record_ends.append(len(self._records))
        self.lengths.append(len(tokens))
        label = (prompt.source, prompt.reward)
        self.labels.append(self._labels.setdefault(label, len(self._labels)))
        self.identities.append(int.from_bytes(identity))
        # The source's name and reward stay out, since either may come from a path.
        self._content.update(identity + _CANONICAL.encode(content).encode())

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Prompt:
        record = self._records[self._record_ends[index] : self._record_ends[index + 1]]
        messages, answer, columns, source, reward, opens_reasoning = pickle.loads(record)
        tokens = self._tokens[self._token_ends[index] : self._token_ends[index + 1]].tolist()
        return Prompt(messages, answer, columns, source, reward, tokens, opens_reasoning)

    def digest(self) -> bytes:
        return self._content.digest()
