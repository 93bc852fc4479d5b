"""Whether a response has just completed one of the recipe's stop strings."""

from collections.abc import Sequence

from hybridrl.generation.engine import EngineSettings


class StopStrings:
    def __init__(self, settings: EngineSettings) -> None:
        self._strings = settings.stop_strings
        self.reach = max((len(each.encode()) for each in self._strings), default=0)
        """The most tokens that one can span, since a token is at least one byte."""
        if self._strings:
            import transformers

            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                settings.tokenizer_folder, trust_remote_code=settings.source.trust_remote_code
            )

    def end(self, tokens: Sequence[int]) -> bool:
        if not self._strings:
            return False
        tail = self._tokenizer.decode(tokens[-self.reach - 1 :])
        return any(each in tail for each in self._strings)
