"""The check at the start, which compares the fast path with the model's own forward pass."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hybridrl.core.batch import Batch
from hybridrl.core.episode import Episode

_PROMPT_TOKENS, _RESPONSE_TOKENS = 6, (6, 6, 4)
_SMALL, _LARGE = 2.0**-10, 2.0**15  # Every floating-point type holds these exactly.


def probe_rows(config: Any, other_neighbour: bool = False) -> Batch:
    """Make three short rows, of which the first two share their prompt.

    With `other_neighbour`, the first row has another response of the same length.
    """
    marks = [n for name, n in vars(config).items() if name.endswith(("_token_id", "_token_index"))]
    size = min(config.get_text_config().vocab_size, 1000)
    plain = torch.tensor([token for token in range(size) if token not in marks])
    generator = torch.Generator().manual_seed(0)
    tokens = plain[torch.randint(len(plain), (4, 2 * _PROMPT_TOKENS), generator=generator)]
    # Rows are packed in the order of their tokens, which must be this one with either neighbour.
    tokens[[0, 2], 0] = plain[[len(plain) // 3, len(plain) // 2]]
    tokens[[0, 3, 1], _PROMPT_TOKENS] = plain[[len(plain) * n // 5 for n in (2, 3, 4)]]
    tokens[[1, 3], :_PROMPT_TOKENS] = tokens[0, :_PROMPT_TOKENS].clone()
    rows = zip(tokens[[3 if other_neighbour else 0, 1, 2]].tolist(), _RESPONSE_TOKENS, strict=True)
    return Batch.of(
        [Episode.of(row[: _PROMPT_TOKENS + n], [0] * _PROMPT_TOKENS + [1] * n) for row, n in rows]
    )


def gap_between(found: Tensor, expected: Tensor, dtype: torch.dtype) -> str | None:
    """Describe the difference between two outputs, if rounding does not explain it."""
    gap = float((found - expected).abs().mean() / expected.abs().mean().clamp(min=1))
    if gap < (1e-4 if dtype == torch.float32 else 3e-2):
        return None
    return f"the outputs differ from its own forward pass by {gap:.1e}"


def leaks(model: Any, run: Callable[[Batch], Tensor]) -> bool:
    """Say whether one packed sequence changes the outputs of those that follow it.

    Rounding can hide a leak from `gap_between`. Here all shapes stay the same, so without a leak
    the outputs are the same too. Only experts round by their number of tokens, so they are muted.
    """
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if "experts" in name.split(".") and list(module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_hook(lambda _, __, output: output * 0))
        first, second = (run(probe_rows(model.config, other)) for other in (False, True))
    return bool((first - second)[_RESPONSE_TOKENS[0] :].abs().max() > 1e-6)


def logit_transform(model: Any, decoder: nn.Module, tokens: Tensor) -> tuple[float, float | None]:
    """Find the scale and the soft cap that the model applies to its logits.

    Configs name these in many ways. So the model is run on `tokens` [1, 2], with one small and one
    large number in place of the decoder's output, and a head that passes them on.
    """

    def known_values(_: nn.Module, __: Any, output: Any) -> None:
        output[0][0, 0], output[0][0, 1] = _SMALL, _LARGE

    def first_input(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return inputs[0][..., :1].double().expand_as(output).clone()

    head = model.get_output_embeddings()
    with decoder.register_forward_hook(known_values), head.register_forward_hook(first_input):
        small, large = model(input_ids=tokens, use_cache=False).logits[0, :2, 0].tolist()
    if not 0 < small < large < small * _LARGE / _SMALL / 2:
        return small / _SMALL, None
    return large * math.atanh(small / large) / _SMALL, large
