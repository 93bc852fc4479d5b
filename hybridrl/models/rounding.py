"""Rounding weights to half precision without losing what was learnt."""

import math
import zlib

import torch
from torch import Tensor

from hybridrl.devices import to_device

_FLOAT32_FRACTION_BITS = 23


def stochastically_rounded(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Round each float32 entry up or down, with the chances that keep its mean.

    A published weight lies on the grid of its type, and training moves it by a small part of one
    step. The nearest value is then the published one again, and the change is lost.

    The random bits depend only on `name` and an entry's place, so every device and every call
    gives the same result. They are a row's bits XOR a column's, which is cheap to draw and
    pairwise independent: a sum of the errors has the variance that independent bits would give.
    """
    if dtype == torch.float32:
        return weight
    steps = 2 ** (_FLOAT32_FRACTION_BITS + round(math.log2(torch.finfo(dtype).eps)))
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    rows, columns = (
        to_device(torch.randint(steps, size, generator=generator, dtype=torch.int32), weight.device)
        for size in ((*weight.shape[:-1], 1), weight.shape[-1:])
    )
    bits = (rows ^ columns).view(weight.shape).add_(weight.view(torch.int32))
    return bits.bitwise_and_(-steps).view(torch.float32).to(dtype)
