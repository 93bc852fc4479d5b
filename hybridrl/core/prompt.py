"""One row of a data set, as the rest of the program sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

    from hybridrl.core.images import ImageRef, ImageSpan


@dataclass(frozen=True, slots=True)
class EncodedReply:
    """What a row has after its prompt, to be trained on. Its arrays are as an `Episode`'s."""

    messages: list[dict[str, Any]]
    """The messages that follow the prompt's. The last is the assistant's."""
    tokens: "np.ndarray"
    """The whole conversation, with the prompt."""
    loss_mask: "np.ndarray"
    parents: "np.ndarray | None" = None
    """Only where the template rewrites earlier turns, so that the tokens form a tree."""
    images: Sequence["ImageSpan"] = ()


@dataclass(frozen=True, slots=True)
class Prompt:
    messages: list[dict[str, Any]]
    """The conversation that the model is asked to continue."""
    answer: Any = None
    """The row's answer, with a number as text, and a worked solution cut to its final answer.

    Users' rewards get this, so it keeps its form: a list in JSON text stays text, and the index of
    an option stays an index. A verifier calls `cells.accepted_answers` for the texts that count
    as right, and asks for `right_label` in multiple choice.
    """
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's other columns, which a reward function may ask for by name.

    A row with options, in whatever layout, also has `option_labels` and `option_texts`. These are
    lists of texts, in the order in which the model is shown them. The labels are A, B and so on,
    unless the row has its own, which may be numbers. Where the answer names an option,
    `right_label` is that option's label. The column `choices` itself stays as it was published.
    """
    source: str = "train"
    """The name under which this row's metrics are split."""
    reward: str | None = None
    """The row's own reward, from its source's settings or its data set's name."""
    tokens: Sequence[int] = ()
    """The templated messages. Engine and trainer both see exactly these ids."""
    opens_reasoning: bool = False
    """The template ended inside `<think>` or the like, so the response starts as reasoning."""
    id: str = ""
    """The row's own `id`, `task_id` or the like. Without one, its file's name and row number."""
    cells: Mapping[str, Any] = field(default_factory=dict)
    """Every column of the row as it was published, under its own name, for peers' rewards."""
    prompt_was_text: bool = False
    """The row gave its prompt as text, and not as messages."""
    uses: Mapping[str, str] = field(default_factory=dict)
    """What the loader made of each column that it used, such as `{"question": "prompt"}`."""
    reasoning_marks: Sequence[str] = ()
    """The model's own marks around reasoning, as in `data.reasoning_marks`, if they are known."""
    template_args: Mapping[str, Any] = field(default_factory=dict)
    """The row's own `tools` and other arguments to the chat template."""
    replies: Sequence[EncodedReply] = ()
    """Under `sft` one, and in a pair the chosen and then the rejected."""
    images: Sequence["ImageSpan"] = ()
    """The images that the messages mark, with their places among `tokens`."""

    @property
    def images_by_mark(self) -> dict[str, "ImageRef"]:
        return {span.image.mark: span.image for span in self.images}
