"""The published peaks of common GPUs.

Rates are dense, without sparsity. Those of the A100 (80 GB), both H100s, the H200, the B200 and the
L40S are from the tables of Stas Bekman's Machine Learning Engineering (compute/accelerator), but
for the B200's float32. The half-precision rates of the H20 and the RTX 4090 are those by which
public trainers compute their MFU. All other figures, and all links, are from memory of NVIDIA's
data sheets. The network is not the card's, but what nodes with such cards are usually rented with.
"""

import re
from typing import NamedTuple

from hybridrl.core.errors import InputError
from hybridrl.core.units import GIB


class Card(NamedTuple):
    name: str
    """Its value of `cluster.card`. The driver's name for the GPU has each of its parts."""
    gib: int
    half_tflops: float
    float32_tflops: float
    memory_gb_per_s: float
    node_gb_per_s: float
    """To another GPU of the node, in one direction: NVLink, or else PCIe."""
    host_gb_per_s: float
    network_gb_per_s: float
    """One GPU's share of its node's."""
    bfloat16: bool = True
    hidden_gib: float = 0
    """What CUDA never sees, on cards whose error correction takes a part of the memory."""


CARDS = (
    Card("T4", 16, 65, 8.1, 320, 16, 16, 1.5, bfloat16=False, hidden_gib=1.5),
    Card("L4", 24, 121, 30.3, 300, 32, 32, 1.5, hidden_gib=2),
    Card("A10", 24, 125, 31.2, 600, 32, 32, 1.5, hidden_gib=2),
    Card("RTX-4090", 24, 165, 82.6, 1008, 16, 32, 1.5),
    Card("A100-40GB", 40, 312, 19.5, 1555, 300, 32, 25),
    Card("L40S", 48, 362, 91.6, 860, 32, 32, 6, hidden_gib=4),
    Card("H100", 80, 989, 67, 3350, 450, 64, 50),
    Card("H100-PCIe", 80, 756, 51, 2000, 64, 64, 12),
    Card("A100", 80, 312, 19.5, 2000, 300, 32, 25),
    Card("H20", 96, 148, 44, 4000, 450, 64, 25),
    Card("H200", 141, 989, 67, 4800, 450, 64, 50),
    Card("B200", 180, 2250, 75, 8000, 900, 64, 50),
)
"""Of those with the same memory, the first is assumed if only the memory is known."""
_NEVER_ASSUMED = "H20"
_IN_A_SLOT = {"pcie", "nvl", "rtx"}
"""Parts of the names of GPUs that NVLink joins at most in small sets."""


def card_named(name: str) -> Card:
    if card := card_of(name):
        return card
    raise InputError(
        f"cluster.card={name} is not in the table. Use one of {', '.join(x.name for x in CARDS)}. "
        "For another card, name the most alike, and set cluster.device_memory."
    )


def card_of(device_name: str) -> Card | None:
    """Find the card for a name such as `NVIDIA A100-SXM4-40GB`."""
    found = [card for card in CARDS if _parts(card.name) <= _parts(device_name)]
    return max(found, key=lambda card: len(card.name), default=None)


def card_with_memory(size: int) -> Card:
    usual = (card for card in CARDS if card.name != _NEVER_ASSUMED)
    return min(usual, key=lambda card: abs(card.gib * GIB - size))


def as_linked(card: Card, device_name: str) -> Card:
    """Give the card PCIe for its link if the name is one such as `NVIDIA A100 80GB PCIe`."""
    slower = min(card.node_gb_per_s, card.host_gb_per_s)
    return card._replace(node_gb_per_s=slower) if _IN_A_SLOT & _parts(device_name) else card


def _parts(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", re.sub(r"(?<=rtx)", " ", name.lower())))
