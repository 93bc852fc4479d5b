"""A Hugging Face model, sharded over the ranks, that scores the tokens of trajectories."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from hybridrl.balancing import into_microbatches
from hybridrl.errors import InputError
from hybridrl.layout import Layout
from hybridrl.models.names import stored_tensors, to_checkpoint
from hybridrl.models.plans import rope_follows_length
from hybridrl.models.skeleton import (
    ModelSource,
    attention_span,
    blocks_of,
    build_skeleton,
    plain_attention,
)
from hybridrl.training import attention, sharding
from hybridrl.training.head import Head, Scores
from hybridrl.training.mesh import mesh_of
from hybridrl.training.offload import Offloader
from hybridrl.training.packing import Packed, Row, pack, sizes_of
from hybridrl.training.pipeline import Stage
from hybridrl.training.probe import why_packing_is_wrong
from hybridrl.training.sequence_parallel import MeanGradient, Share, joined, padded, share_of
from hybridrl.training.tensor_parallel import split_matrices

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
    layout: Layout = field(default_factory=Layout)
    on_progress: Callable[[], None] = field(default=lambda: None)
    """Called after each unit of work, to tell a long phase from a hang."""


class _Root(nn.Module):
    """FSDP's outermost unit: whatever runs inside `forward` sees gathered weights."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()

    def reshard(self) -> None:
        """FSDP overrides this and the next, where the model is sharded."""

    def reset_iter_state(self) -> None:
        pass


class ShardedModel:
    """Every method is a collective: all ranks of the process group call it together.

    Ranks of the same `Layout.data_rank` must be given the same rows.
    """

    _stage: Stage | None = None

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
        self.mesh = mesh_of(execution.layout, self.device)
        masters = trainable and source.lora is None
        build = functools.partial(
            build_skeleton, source, torch.float32 if masters else execution.dtype
        )
        self.module = self._whole = build()
        if not trainable:
            self.module.requires_grad_(False)
        self.gradient_sums: list[tuple[Any, list[str]]] = []
        """Process groups over which gradients must still be summed after FSDP, and of what."""
        self.tied: list[str] = []
        """Tensors that another stage holds too."""
        self._root: Any = _Root(self.module)
        if execution.layout.pipeline > 1:
            self._whole = build()
            self._stage = Stage(self.module, self.mesh, self.device, execution.dtype)
        self._divide()
        sharding.allocate(self._root, self.device)
        new_head = self._load(trainable, seed)
        self.packs = True
        """Whether the fast path is right for this model. If not, it runs one row at a time."""
        self._choose_path()
        for weight in new_head:
            weight.zero_()
        self._rewrite_blocks()
        # FSDP settles its storages in the first forward pass, so these come after it.
        self.tensors = self._own_tensors()
        self.offloader = Offloader(self.module.parameters(), self.device)

    def microbatches(self, rows: Sequence[Row]) -> list[list[int]]:
        """Row numbers for each micro-batch. All ranks get equally many; some may be empty."""
        sizes = sizes_of(rows, self.packs and self.execution.share_prompts)
        limit = self.execution.tokens_per_microbatch if self.packs else 1
        span = attention_span(self.module.config)
        batches = into_microbatches(sizes, limit, span)
        count = most_on_any_rank(len(batches))
        if self._stage:
            count = max(count, self.execution.layout.pipeline)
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
        """In a pipeline, use `run`."""
        path = self._packed_scores if self.packs else self._plain_scores
        return self._root(functools.partial(path, packed))

    def run(
        self,
        rows: Sequence[Row],
        batches: Sequence[list[int]],
        finish: Callable[[list[int], Packed, Scores], Tensor | None],
        between: Callable[[], None] = lambda: None,
    ) -> None:
        """Run each micro-batch forward, and backward from the loss that `finish` makes of it.

        Only a pipeline's last stage calls `finish`. `between` is called while nothing is in flight.
        """
        for part in self._stage.rounds(batches) if self._stage else ([b] for b in batches):
            between()
            packs = [self.pack([rows[index] for index in indices]) for indices in part]
            if self._stage:
                self._run_round(self._stage, part, packs, finish)
            elif (loss := finish(part[0], packs[0], self(packs[0]))) is not None:
                loss.backward()
            self.execution.on_progress()

    @torch.no_grad()
    def score(self, rows: Sequence[Row]) -> Scores:
        """On the host, for the scored tokens of all rows, row after row."""
        self.offloader.onload()
        found: dict[int, Tensor] = {}

        def keep(indices: list[int], packed: Packed, scores: Scores) -> None:
            parts = torch.stack([part for part in scores if part is not None])
            found.update(zip(indices, parts.split(packed.counts, dim=1), strict=False))

        self.run(rows, self.microbatches(rows), keep)
        self._root.reshard()
        scores = [Scores(*torch.empty(3, 0))]
        if found:
            scores = [Scores(*torch.cat([found[index] for index in range(len(rows))], dim=1).cpu())]
        if self._stage:
            last = self.execution.layout.pipeline - 1
            dist.broadcast_object_list(scores, group=self.mesh.pipeline, group_src=last)
        return scores[0]

    def checkpoint_tensors(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors under their checkpoint names, gathered one at a time.

        An offloaded model stays so, since the engine's copy may leave it no room.
        """

        def gathered(name: str, dtype: torch.dtype) -> Tensor:
            self.execution.on_progress()
            with self.offloader.lending(self.tensors[name]) as lent:
                tensor = self.tensors[name].detach().to(dtype, copy=lent)
            if isinstance(tensor, DTensor) and sharding.shard_count(tensor) > 1:
                return tensor.full_tensor()
            return sharding.local(tensor)

        if (stage := self._stage) is None:
            return to_checkpoint(self._whole, gathered, dtype)
        likes = stored_tensors(self._whole)

        def from_its_stage(name: str, dtype: torch.dtype) -> Tensor:
            self.execution.on_progress()
            if (home := stage.holders[name][0]) == self.mesh.stage:
                tensor = gathered(name, dtype).contiguous()
            else:
                tensor = torch.empty(likes[name].shape, dtype=dtype, device=self.device)
            dist.broadcast(tensor, group=self.mesh.pipeline, group_src=home)
            return tensor

        return to_checkpoint(self._whole, from_its_stage, dtype)

    def _own_blocks(self) -> dict[str, nn.Module]:
        names = list(blocks_of(self._whole))
        own = self.execution.layout.layers_of(self.mesh.stage, len(names))
        return {names[index]: self.module.get_submodule(names[index]) for index in own}

    def _own_tensors(self) -> dict[str, Tensor]:
        renamed = self._stage.stored_as if self._stage else {}
        return {renamed.get(name, name): t for name, t in stored_tensors(self.module).items()}

    def _divide(self) -> None:
        layout, blocks = self.execution.layout, self._own_blocks()
        config = self.module.config.get_text_config()
        if layout.sequence > 1 and rope_follows_length(config):
            raise InputError(
                f"The rotary frequencies of {self.source.folder} change with the length. "
                "Set train.sequence_parallel=1."
            )
        if layout.tensor > 1:
            partial = [
                f"{path}.{name}"
                for path, block in blocks.items()
                for name in split_matrices(block, config, self.mesh.tensor)
            ]
            self.gradient_sums.append((self.mesh.tensor.get_group(), partial))
        sharding.shard(self._root, list(blocks.values()), self.mesh, self.execution.dtype)
        names = list(self._own_tensors())
        if layout.replicas > 1:
            self.gradient_sums.append((self.mesh.replicas.get_group(), names))
        if self._stage:
            self.tied = [name for name in names if len(set(self._stage.holders[name])) > 1]
            self.gradient_sums.append((self.mesh.ends, self.tied))

    def _rewrite_blocks(self) -> None:
        for index, block in enumerate(self._own_blocks().values()):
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
        missing = sharding.load_shards(self._whole, self._own_tensors(), self.source.folder, seed)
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

    def _run_round(
        self,
        stage: Stage,
        batches: Sequence[list[int]],
        packs: list[Packed],
        finish: Callable[[list[int], Packed, Scores], Tensor | None],
    ) -> None:
        length = -(-max(len(each.tokens) for each in packs) // self.execution.layout.sequence)

        def onward(packed: Packed) -> Tensor:
            if self.packs:
                hidden = self._packed_hidden(packed, self._share(packed))
            else:
                hidden = self._plain_hidden(packed)
            return padded(hidden.to(self.execution.dtype), length)

        def step(number: int) -> Tensor:
            self.execution.on_progress()
            packed = packs[number]
            if not stage.last:
                return self._root(functools.partial(onward, packed))
            loss = finish(batches[number], packed, self(packed))
            return torch.zeros(1, device=self.device) if loss is None else loss.float().reshape(1)

        stage.run(len(packs), length, step)

    def _share(self, packed: Packed) -> Share:
        if self.execution.layout.sequence * self.execution.layout.tensor > 1:
            return share_of(packed, self.mesh)
        return Share(packed.tokens, packed.positions, packed.predictors, packed.targets)

    def _packed_hidden(
        self, packed: Packed, share: Share, seen: set[int | None] | None = None
    ) -> Tensor:
        group = self.mesh.sequence.get_group() if self.execution.layout.sequence > 1 else None
        state = attention.PackedAttention(packed.segments, self.execution.kernel, group)
        hidden = self.module.base_model(
            input_ids=share.tokens[None],
            position_ids=share.positions[None],
            use_cache=False,
            packed_attention=state,
        )[0][0]
        if seen is not None:
            seen |= state.windows_seen
        return hidden

    def _plain_hidden(self, packed: Packed) -> Tensor:
        return self.module.base_model(input_ids=packed.tokens[None], use_cache=False)[0][0]

    def _packed_scores(self, packed: Packed, seen: set[int | None] | None = None) -> Scores:
        share = self._share(packed)
        hidden = self._packed_hidden(packed, share, seen)
        if self.execution.layout.tensor > 1:
            hidden = MeanGradient.apply(hidden, self.mesh.tensor)
        hidden = hidden.index_select(0, share.predictors)
        if self._has_logits:
            output = self.module.get_output_embeddings()
            scores = self.head(hidden, output.weight, output.bias, share.targets)
        else:
            scores = self._values(hidden)
        return scores if share.order is None else joined(scores, share.order, self.mesh)

    def _plain_scores(self, packed: Packed) -> Scores:
        """One row through the model's own forward pass."""
        if not self._has_logits:
            return self._values(self._plain_hidden(packed)[packed.predictors])
        logits = self.module(input_ids=packed.tokens[None], use_cache=False).logits
        return self.head.from_logits(logits[0, packed.predictors], packed.targets)

    @property
    def _has_logits(self) -> bool:
        return self.source.head == "tokens" and (self._stage is None or self._stage.last)

    def _values(self, hidden: Tensor) -> Scores:
        if self._stage and not self._stage.last:  # Something for the probe to compare.
            return Scores(hidden.float().norm(dim=1))
        return Scores(self.module.score(hidden).float().sum(1))

    @torch.no_grad()
    def _choose_path(self) -> None:
        own_layers = functools.partial(self.execution.layout.layers_of, self.mesh.stage)
        reason = why_packing_is_wrong(
            self.module, own_layers, self.execution.dtype, self._probe_plain, self._probe_packed
        )
        if most_on_any_rank(reason is not None):
            reason = reason or "another stage's layers cannot be packed"
            if self.execution.layout.sequence > 1:
                raise InputError(
                    f"{self.source.folder} cannot be trained on packed sequences: {reason}. "
                    "Set train.sequence_parallel=1."
                )
            log.warning("Training one sequence at a time, which is slower: %s.", reason)
            self.packs = False
            self.module.config._attn_implementation = plain_attention(self.module)
        self._root.reshard()

    def _probe_plain(self, row: Row) -> Tensor:
        self.module.config._attn_implementation = plain_attention(self.module)
        return self._root(functools.partial(self._plain_scores, self.pack([row]))).values

    def _probe_packed(self, rows: list[Row], seen: set[int | None]) -> Tensor:
        self.module.config._attn_implementation = attention.IMPLEMENTATION
        try:
            return self._root(functools.partial(self._packed_scores, self.pack(rows), seen)).values
        except attention.UnsupportedAttention:
            self._root.reset_iter_state()
            raise


def most_on_any_rank(value: int) -> int:
    """On the host, so that it never waits for a GPU's queue."""
    most = torch.tensor(int(value))
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)
