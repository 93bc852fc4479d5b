"""What collectives send, and over which link."""

from hybridrl.driver.planning.work import Amounts

_RANKS_FOR_ONE_LATENCY = 8


def ring(size: float, ranks: int, stride: int, node: int, calls: float = 0) -> Amounts:
    """Count a gather or a scatter of `size` bytes in all, among ranks that lie `stride` apart.

    A node has `node` devices. Those in the ring each bring their share of the network.
    """
    if ranks <= 1:
        return {}
    sent, together = size * (ranks - 1) / ranks, max(1, node // stride)
    amounts = {"collectives": calls * max(1, ranks / _RANKS_FOR_ONE_LATENCY)}
    if ranks <= together:
        return amounts | {"node": sent}
    return amounts | {"network": sent / together}


def all_to_all(size: float, ranks: int, stride: int, node: int, calls: float) -> Amounts:
    """Count a rank's `size` bytes going in equal parts to ranks that lie `stride` apart."""
    if ranks <= 1:
        return {}
    together = min(ranks, max(1, node // stride))
    return {
        "node": size * (together - 1) / ranks,
        "network": size * (ranks - together) / ranks,
        "collectives": calls * max(1, ranks / _RANKS_FOR_ONE_LATENCY),
    }
