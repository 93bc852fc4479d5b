"""What an engine tells the plan about itself, without importing its library."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any, ClassVar

from hybridrl.backends.engine import Engine, EngineSettings
from hybridrl.backends.hf.shape import Shape
from hybridrl.core.units import FLOAT32, ceil_div

VOCABULARY_MULTIPLE = 64
"""An engine with tensor parallelism pads the embedding to a multiple of this many rows."""


def installed_version(package: str, folder: str | None = None) -> str | None:
    """Return a package's release in this environment, or in `folder` if one is given."""
    found = metadata.distributions(name=package, path=[folder] if folder else sys.path)
    return next((each.version for each in found), None)


@dataclass(frozen=True)
class EngineDescription(ABC):
    """One kind of engine, for one model and machine. Sizes are those of one device."""

    shape: Shape
    on_gpu: bool
    dtype: str
    max_tokens: int
    tensor_parallel: int
    args: Mapping[str, Any]

    name: ClassVar[str]
    """Its value of `rollout.engine`."""
    package: ClassVar[str | None] = None
    """The library that it needs beside hybridrl's own requirements."""
    args_key: ClassVar[str | None] = None
    """The key under `rollout` whose `args` are passed on to the library."""
    reserved_args: ClassVar[Mapping[str, str]] = {}
    """Those that would break weight sync or sampling, each with the key to use instead, if any."""
    has_tensor_parallel: ClassVar[bool] = False
    has_paged_cache: ClassVar[bool] = False
    """Whether it allocates the whole KV cache at its start, and preempts sequences when the
    cache is full."""
    time_costs: ClassVar[Mapping[str, Mapping[str, float]]]
    """By device type, the multiple of its ideal time that each kind of work takes in generation.
    The kinds are those of the plan's `work.KINDS`. A CPU's are from `benchmark_plan.py fit`."""
    sync_costs: ClassVar[Mapping[str, Mapping[str, float]]]
    """The same for waking, taking the weights and going to sleep."""

    @staticmethod
    @abstractmethod
    def start(settings: EngineSettings) -> Engine: ...

    @staticmethod
    def version() -> str | None:
        """Return the release of its `package`, if that is installed."""
        return None

    @staticmethod
    def is_automatic() -> bool:
        """Tell whether `rollout.engine=auto` may take it in this environment."""
        return True

    @staticmethod
    def check_gpu_machine() -> str | None:
        """Raise RunError if the machine lacks something that it needs. Return any remark."""
        return None

    @property
    def itemsize(self) -> int:
        return FLOAT32 if self.dtype == "float32" else 2

    def why_unavailable(self) -> str | None:
        """Say why it cannot run on this machine as that is set up, and what to do about it."""
        return None

    def why_unsuited(self) -> str | None:
        """Say why it cannot run this model on this kind of device, and what to do about it."""
        return None

    def cuda_graph_bytes(self, sequences: int) -> int:
        return 0

    @property
    @abstractmethod
    def block_bytes(self) -> int:
        """The unit in which the cache is given to sequences."""

    @abstractmethod
    def least_cache_bytes(self) -> int:
        """Count the smallest cache in which a longest sequence can be sampled."""

    @abstractmethod
    def filled_bytes(self, sequences: int, prompts: int, shared_tokens: int, tokens: int) -> int:
        """Count what sequences of `tokens` fill, which begin with one of `prompts` prefixes."""

    @abstractmethod
    def max_sequences(self, wanted: int) -> int:
        """Choose how many sequences to decode at once, when there is work for `wanted`."""

    @abstractmethod
    def sequences_in(self, cache_bytes: int, most: int) -> int:
        """Count how many of `most` sequences it can decode at once with such a cache."""

    def batched_tokens(self, cache_bytes: int) -> int | None:
        """Choose the tokens of a forward pass to go with such a cache. None is its least."""
        return None

    def weight_bytes(self) -> int:
        return ceil_div(self.shape.parameters * self.itemsize, self.tensor_parallel)

    def loading_bytes(self) -> int:
        """Count what a weight update adds to the weights."""
        return self.shape.largest_transfer * self.itemsize

    @abstractmethod
    def step_bytes(self, sequences: int, batched_tokens: int | None) -> int:
        """Count what decoding adds to the weights and the cache."""
