"""Sharing this machine's GPUs, cores and memory among the points that train side by side."""

import os
from collections.abc import Sequence
from typing import NamedTuple


class Need(NamedTuple):
    devices: int
    host_bytes: int


class Share(NamedTuple):
    gpus: tuple[str, ...] = ()
    cores: tuple[int, ...] = ()
    """None of either means no limit on them."""
    host_bytes: int = 0


class Machine:
    def __init__(
        self, gpus: int, host_bytes: int | None, needs: Sequence[Need], jobs: int | None
    ) -> None:
        """Plan for points with these `needs`, of which at most `jobs` train at once."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [x.strip() for x in visible.split(",")] if visible else map(str, range(gpus))
        self._gpus, self._cores = list(names)[:gpus], sorted(os.sched_getaffinity(0))
        self._host_bytes, self._taken = host_bytes, list[Share]()
        fitting = [(gpus or len(self._cores)) // min(each.devices for each in needs), len(needs)]
        if host_bytes:
            fitting.append(host_bytes // max(1, min(each.host_bytes for each in needs)))
        self.at_once = max(1, min(*fitting, jobs or len(needs)))

    def take(self, need: Need) -> Share | None:
        """Reserve a point's share, or return None until others have given theirs back."""
        gpus = [x for x in self._gpus if all(x not in each.gpus for each in self._taken)]
        cores = [x for x in self._cores if all(x not in each.cores for each in self._taken)]
        used_bytes = need.host_bytes + sum(each.host_bytes for each in self._taken)
        if self._gpus:
            share = Share(tuple(gpus[: need.devices]), (), need.host_bytes)
            is_free = len(gpus) >= need.devices
        else:  # CPU devices may outnumber the cores.
            count = min(len(self._cores), max(need.devices, len(self._cores) // self.at_once))
            share, is_free = Share((), tuple(cores[:count]), need.host_bytes), len(cores) >= count
        has_room = len(self._taken) < self.at_once and used_bytes <= (
            self._host_bytes or used_bytes
        )
        if self._taken and not (is_free and has_room):
            return None
        self._taken.append(share)
        return share

    def give_back(self, share: Share) -> None:
        self._taken.remove(share)
