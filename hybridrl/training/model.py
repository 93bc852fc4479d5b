"""A Hugging Face model, sharded over the ranks, that scores the tokens of trajectories."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from hybridrl.balancing import into_microbatches
from hybridrl.errors import InputError
from hybridrl.models.names import stored_tensors, to_checkpoint
from hybridrl.models.skeleton import (
    ModelSource,
    attention_span,
    blocks_of,
    build_skeleton,
    plain_attention,
)
from hybridrl.training import attention, sharding
from hybridrl.training.head import Head, Scores
from hybridrl.training.offload import Offloader
from hybridrl.training.packing import Packed, Row, pack, sizes_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Execution:
    """How a model runs. Only `dtype` changes what it computes."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    kernel: attention.Kernel = attention.sdpa_kernel
    tokens_per_microbatch: int = 4096
    checkpointed_layers: int = 0
    share_prompts: bool = True
    compile: bool = False
    on_progress: Callable[[], None] = field(default=lambda: None)
    """Called after each unit of work, to tell a long phase from a hang."""


class _Root(nn.Module):
    """FSDP's outermost unit: whatever runs inside `forward` sees gathered weights."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Scores]) -> Scores:
        return compute()

    def reshard(self) -> None:
        """FSDP overrides this and the next, where the model is sharded."""

    def reset_iter_state(self) -> None:
        pass


class ShardedModel:
    """Every method is a collective: all ranks of the process group call it together."""

    def __init__(
        self,
        source: ModelSource,
        execution: Execution,
        head: Head = Head(),  # noqa: B008 (it is immutable)
        trainable: bool = False,
        seed: int = 0,
    ) -> None:
        self.source, self.execution, self.head = source, execution, head
        self.device = execution.device
        self.mesh = DeviceMesh.from_group(dist.group.WORLD, self.device.type)  # type: ignore[arg-type]
        masters = trainable and source.lora is None
        self.module = build_skeleton(source, torch.float32 if masters else execution.dtype)
        if not trainable:
            self.module.requires_grad_(False)
        self._root: Any = _Root(self.module)
        sharding.shard(self._root, self.module, self.mesh, execution.dtype)
        sharding.allocate(self._root, self.device)
        new_head = self._load(trainable, seed)
        self.packs = True
        """Whether the fast path is right for this model. If not, it runs one row at a time."""
        self.module.config._attn_implementation = attention.IMPLEMENTATION
        self._choose_path()
        for weight in new_head:
            weight.zero_()
        self._rewrite_blocks()
        # FSDP settles its storages in the first forward pass, so these come after it.
        self.tensors = stored_tensors(self.module)
        self.offloader = Offloader(self.module.parameters(), self.device)

    def microbatches(self, rows: Sequence[Row]) -> list[list[int]]:
        """Row numbers for each micro-batch. All ranks get equally many; some may be empty."""
        sizes = sizes_of(rows, self.packs and self.execution.share_prompts)
        limit = self.execution.tokens_per_microbatch if self.packs else 1
        span = attention_span(self.module.config)
        batches = into_microbatches(sizes, limit, span)
        count = most_on_any_rank(len(batches))
        if count > len(batches):
            evened = into_microbatches(sizes, limit, span, at_least=count)
            fits = len(evened) == count
            batches = evened if fits else batches + [[] for _ in range(count - len(batches))]
        return batches

    def pack(self, rows: Sequence[Row]) -> Packed:
        """With no rows, a filler that keeps this rank in step with the others' collectives."""
        filler = Row(torch.zeros(2, dtype=torch.long), torch.tensor([False, True]))
        return pack(rows or [filler], self.execution.share_prompts, self.device)

    def __call__(self, packed: Packed) -> Scores:
        path = self._packed_scores if self.packs else self._plain_scores
        return self._root(functools.partial(path, packed))

    @torch.no_grad()
    def score(self, rows: Sequence[Row]) -> Scores:
        """On the host, for the scored tokens of all rows, row after row."""
        self.offloader.onload()
        found: dict[int, Tensor] = {}
        for indices in self.microbatches(rows):
            packed = self.pack([rows[index] for index in indices])
            parts = torch.stack([part for part in self(packed) if part is not None])
            found.update(zip(indices, parts.split(packed.counts, dim=1), strict=False))
            self.execution.on_progress()
        self._root.reshard()
        if not rows:
            return Scores(*torch.empty(3, 0))
        return Scores(*torch.cat([found[index] for index in range(len(rows))], dim=1).cpu())

    def checkpoint_tensors(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors under their checkpoint names, gathered one at a time.

        An offloaded model stays so, since the engine's copy may leave it no room.
        """

        def whole(name: str, dtype: torch.dtype) -> Tensor:
            self.execution.on_progress()
            with self.offloader.lending(self.tensors[name]) as lent:
                tensor = self.tensors[name].detach().to(dtype, copy=lent)
            if isinstance(tensor, DTensor) and self.mesh.size() > 1:
                return tensor.full_tensor()
            return sharding.local(tensor)

        return to_checkpoint(self.module, whole, dtype)

    def _rewrite_blocks(self) -> None:
        for index, block in enumerate(blocks_of(self.module).values()):
            forward = block.forward
            if self.execution.compile:  # Every micro-batch has another length.
                forward = torch.compile(forward, dynamic=True)
            if index < self.execution.checkpointed_layers:
                forward = functools.partial(
                    checkpoint, forward, use_reentrant=False, preserve_rng_state=False
                )
            block.forward = forward

    def _load(self, trainable: bool, seed: int) -> list[Tensor]:
        """Returns the weights of a critic's new head, which are not 0 yet, for the probe's sake."""
        new_head = []
        missing = sharding.load_shards(self.module, self.source.folder, self.mesh, seed)
        if trainable and self.source.head == "score":  # A critic that starts from a policy.
            for name in [name for name in missing if name.startswith("score.")]:
                new_head.append(sharding.local(self.module.get_parameter(name)).detach().fill_(0.1))
                missing.remove(name)
        if missing:
            raise InputError(
                f"{self.source.folder} has no weights for {', '.join(sorted(missing)[:3])}, which "
                f"a {type(self.module).__name__} needs. Use a complete checkpoint of that kind."
            )
        return new_head

    def _packed_scores(self, packed: Packed, seen: set[int | None] | None = None) -> Scores:
        state = attention.PackedAttention(packed.segments, self.execution.kernel)
        hidden = self.module.base_model(
            input_ids=packed.tokens[None],
            position_ids=packed.positions[None],
            use_cache=False,
            packed_attention=state,
        )[0][0].index_select(0, packed.predictors)
        if seen is not None:
            seen |= state.windows_seen
        if self.source.head == "score":
            return Scores(self.module.score(hidden).float().sum(1))
        output = self.module.get_output_embeddings()
        return self.head(hidden, output.weight, output.bias, packed.targets)

    def _plain_scores(self, packed: Packed) -> Scores:
        """One row through the model's own forward pass."""
        inputs = {"input_ids": packed.tokens[None], "use_cache": False}
        if self.source.head == "score":
            hidden = self.module.base_model(**inputs)[0][0, packed.predictors]
            return Scores(self.module.score(hidden).float().sum(1))
        logits = self.module(**inputs).logits[0, packed.predictors]
        return self.head.from_logits(logits, packed.targets)

    @torch.no_grad()
    def _choose_path(self) -> None:
        reason = self._why_packing_is_wrong()
        if most_on_any_rank(reason is not None):
            log.warning("Training one sequence at a time, which is slower: %s.", reason)
            self.packs = False
            self.module.config._attn_implementation = plain_attention(self.module)
        self._root.reshard()

    def _why_packing_is_wrong(self) -> str | None:
        config = self.module.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(min(config.vocab_size, 1000), (3, 12), generator=generator)
        tokens[1, :6] = tokens[0, :6]
        rows = [Row(each, torch.arange(12) >= 6) for each in tokens]

        self.module.config._attn_implementation = plain_attention(self.module)
        plain = [self._root(functools.partial(self._plain_scores, self.pack([r]))) for r in rows]
        self.module.config._attn_implementation = attention.IMPLEMENTATION
        # The probe is too short to feel these, or feels them too weakly.
        if unknown := kinds - {"full_attention", "sliding_attention"}:
            return f"the model has {', '.join(sorted(unknown))} layers"
        for cap in ("final_logit_softcapping", "attn_logit_softcapping"):
            if getattr(config, cap, None):
                return "the model soft-caps its logits"
        if not getattr(self.module, "_supports_attention_backend", False):
            return "the model's attention cannot be replaced"
        seen: set[int | None] = set()
        try:
            fast = self._root(functools.partial(self._packed_scores, self.pack(rows), seen))
        except attention.UnsupportedAttention as error:
            self._root.reset_iter_state()
            return str(error)
        window = getattr(config, "sliding_window", None)
        if window and (not kinds or "sliding_attention" in kinds) and seen <= {None}:
            return "the model applies its sliding window through a mask"
        expected = torch.cat([each.values for each in plain])
        gap = float((fast.values - expected).abs().mean() / expected.abs().mean().clamp(min=1))
        if not gap < (1e-4 if self.execution.dtype == torch.float32 else 3e-2):
            return f"its packed and plain outputs differ by {gap:.1e}"
        return None


def most_on_any_rank(value: int) -> int:
    """On the host, so that it never waits for a GPU's queue."""
    most = torch.tensor(int(value))
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)
