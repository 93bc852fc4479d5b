"""Rows that a user's code makes during a run, which are read as the data's own rows are."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hybridrl.core.config.data import DataSettings, Source
from hybridrl.core.errors import InputError
from hybridrl.core.images import marks_in
from hybridrl.core.prompt import Prompt
from hybridrl.tasks.data.layouts import data_set_of
from hybridrl.tasks.data.row import Row
from hybridrl.tasks.data.sources import json_lines, understand_sources

SOURCE = "made"
"""The name under which their metrics go, unless they have a `data_source`."""
_OF_READING = {"columns", "answer_format", "option_key", "reward"}


class PromptTooLong(InputError):
    pass


def cells_of(prompt: Prompt) -> dict[str, Any]:
    """Return a row from which this prompt can be made again: its images are files' paths."""
    paths = {mark: image.source for mark, image in prompt.images_by_mark.items()}

    def with_paths(cell: Any) -> Any:
        are_marks = isinstance(cell, list) and all(isinstance(x, str) and x in paths for x in cell)
        return [paths[mark] for mark in cell] if are_marks else cell

    return {name: with_paths(cell) for name, cell in prompt.cells.items()}


def as_stored(row: Any, maker: str) -> dict[str, Any]:
    """Return a copy of a row as JSON values, which is how a checkpoint keeps it."""
    if not isinstance(row, Mapping):
        raise InputError(
            f'{maker}: a row must have named columns, as in {{"prompt": "...", "answer": "..."}}, '
            f"but this is {row!r:.60}."
        )
    try:
        return json.loads(next(json_lines([dict(row)], "train")))
    except InputError as error:
        raise _blamed(maker, row, error) from None


@dataclasses.dataclass(frozen=True)
class RowReader:
    """Reads a row with the columns and the reward of the training sources."""

    settings: DataSettings
    names: Sequence[str]
    """Those of the training sources."""
    guess_rewards: bool
    tokenise: Callable[[Prompt, Row, int], Prompt]

    def __call__(
        self, row: Mapping[str, Any], maker: str, max_tokens: int, check: Callable[[Prompt], None]
    ) -> Prompt:
        try:
            source = Source(rows=[row], **self._source_of(row))
            settings = self.settings.model_copy(update={"train": [source]})
            ((_, prompts),) = understand_sources(settings, guess=self.guess_rewards)
            if not (understood := list(prompts)):
                raise InputError("it is empty. Give it a prompt.")
            prompt = self.tokenise(*understood[0], max_tokens)
            if marks_in(prompt.messages) and not prompt.images:
                raise InputError("it has lost its images. Give their paths in a column `images`.")
            check(prompt)
        except InputError as error:
            raise _blamed(maker, row, error) from None
        has_id = "id" in prompt.uses.values()
        name = data_set_of(prompt.columns) or SOURCE
        return dataclasses.replace(prompt, source=name, id=prompt.id if has_id else SOURCE)

    def _source_of(self, row: Mapping[str, Any]) -> dict[str, Any]:
        ways = [source.model_dump(include=_OF_READING) for source in self.settings.train or ()]
        if (name := data_set_of(row)) in self.names:
            return ways[self.names.index(name)]
        if any(way != ways[0] for way in ways):
            raise InputError(
                "the sources of data.train differ in their columns or rewards. Say whose it takes "
                f"in a column `data_source`: {', '.join(self.names)}."
            )
        return ways[0] if ways else {}


def _blamed(maker: str, row: Mapping[str, Any], error: InputError) -> InputError:
    cause = str(error).replace("data.train, row 1: ", "").replace("data.train, row 1", "it")
    return type(error)(f"{maker}: the row {dict(row)!r:.120} cannot be used: {cause}")
