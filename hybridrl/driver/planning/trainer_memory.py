"""The tensors of one model on one trainer rank, as its back end allocates them."""

import math
from dataclasses import dataclass
from typing import Literal

from hybridrl.backends.fsdp.scans import CHUNK_TOKENS
from hybridrl.backends.hf.shape import Shape
from hybridrl.backends.training.attention import QUERIES_PER_BLOCK
from hybridrl.core.layout import MICROBATCHES_PER_STAGE, ParallelDims
from hybridrl.core.resolved import Kept
from hybridrl.core.units import FLOAT32, ceil_div
from hybridrl.driver.planning.job import Job
from hybridrl.driver.planning.plan import Usage

Kernel = Literal["flash", "varlen", "cuda_sdpa", "cpu_sdpa"]

# The head and the loss work on a teacher's likeliest tokens with int64 indices and gradients.
_TOP_K_COPIES = 7


@dataclass(frozen=True)
class Microbatch:
    """One rank's part of a micro-batch."""

    tokens: int
    keys: int
    """More than `tokens`, since a shared prompt's keys are gathered for each response."""
    scored: int
    longest: int
    head_chunk: int
    in_round: int
    """Micro-batches that a pipeline's schedule runs together."""
    top_k_bytes: int = 0
    """What each scored token carries of a teacher's likeliest tokens."""


@dataclass(frozen=True)
class TrainerMemory:
    shape: Shape
    """As this rank sees it."""
    layout: ParallelDims
    stage: int
    ranks: int
    """Those that shard this stage of one replica."""
    itemsize: int
    trainable: bool
    adamw: bool
    kernel: Kernel
    keeps: tuple[Kept, ...] = ()
    holds_whole_layers: bool = False
    """Whether only the float32 weights and the optimizer's state are sharded over data ranks."""

    @property
    def trains_all(self) -> bool:
        return self.trainable and not self.shape.adapters

    @property
    def trained_parameters(self) -> int:
        whole = self.shape.parameters - self.shape.tower.frozen
        return (self.shape.adapters or whole) if self.trainable else 0

    @property
    def weights(self) -> int:
        frozen = self.shape.tower.frozen if self.trains_all else self.shape.parameters
        return ceil_div(frozen * self.itemsize, self.ranks) + self._float32_shards

    @property
    def gradients(self) -> int:
        return FLOAT32 * self._in_own_layers if self.holds_whole_layers else self._float32_shards

    @property
    def moments(self) -> int:
        return 2 * self._float32_shards if self.adamw else 0

    def scoring(self, batch: Microbatch) -> Usage:
        """Count what a pass without gradients adds to the weights."""
        root, block = self._root_bytes, self._block_bytes
        hidden = self.itemsize * self.shape.width * batch.tokens
        layer = self.shape.forward_bytes(batch.tokens, self.itemsize) + self._masks(batch)
        if self.shape.softmax == "eager":
            layer += self._attention_weights(batch) * 2 * FLOAT32
        moments = (
            Usage(gathered=root + self._root_in_transit),
            Usage(gathered=root + block + 2 * self._block_in_transit, activations=layer),
            Usage(gathered=root, activations=hidden + self._logits(batch)),
        )
        buffers = 2 * batch.in_round * hidden * (self.layout.pipeline > 1)
        buffers += _TOP_K_COPIES * batch.scored * batch.top_k_bytes
        return max(moments, key=sum).plus(Usage(gathered=self._kept_blocks, activations=buffers))

    def backward(self, batch: Microbatch, recomputed_layers: int) -> Usage:
        """Count what a forward and backward pass adds, with earlier gradients present."""
        shape, size = self.shape, self.itemsize
        root, block, prefetched = self._root_bytes, self._block_bytes, self._block_in_transit
        hidden = size * shape.width * batch.tokens
        mean, layer = self._saved_by_layers(batch)
        recomputed = min(recomputed_layers, shape.layers)
        saved = (shape.layers - recomputed) * mean + recomputed * hidden + self._masks(batch)
        tower, in_tower = shape.tower, size * shape.tower.working
        if tower.is_trained and recomputed:
            in_tower += size * min(tower.saved_by_image, tower.saved_by_token * batch.longest)
        elif tower.is_trained:  # Any token may be a placeholder.
            saved += size * tower.saved_by_token * batch.tokens

        head = shape.head if self.trains_all else 0
        last_norm = self._saved_by_norms(shape.width) * batch.tokens
        states = shape.width * batch.scored
        in_head = Usage(
            gathered=root + size * head + prefetched,
            activations=saved
            + last_norm
            + (2 * size + FLOAT32) * states  # With their gradient, and one slice's part of it.
            + self._logits(batch, backward=True)
            + self._kept_logits(batch),
        )

        trained = shape.block if self.trains_all else self._adapters_in_block
        top = saved + (layer if recomputed == shape.layers else 0)
        working = top + 2 * hidden + 2 * size * shape.mlp_width * batch.tokens
        outer = shape.root - shape.tower.frozen if self.trains_all else 0
        if self.uses_fsdp:
            # A layer's float32 gradient waits for its reduction while the next layer's is computed.
            waiting = root + prefetched + size * head + FLOAT32 * trained
            reducing = FLOAT32 * outer + max(size * outer, FLOAT32 * outer // self.ranks)
            reducing += root * ("gathered" in self.keeps)
            # A tied weight's two gradients and their sum exist together.
            embedding = root + size * (outer + 2 * head * shape.tied) + FLOAT32 * trained
            moments = [
                Usage(gathered=waiting + block + size * trained // 2, activations=working),
                Usage(
                    gathered=waiting + size * trained + self.gradients // shape.layers,
                    activations=max(0, top - layer) + hidden,
                ),
                Usage(gathered=max(reducing, embedding, root + self._root_in_transit)),
            ]
        elif self.holds_whole_layers:  # As below, with the embedding divided among tensor ranks.
            ranks = self.layout.tensor
            waiting = size * head * shape.tied // ranks
            largest = (trained - shape.expert_block) * 2 // 3  # The gate and up matrices are one.
            moments = [
                Usage(gathered=waiting + size * largest, activations=working),
                Usage(gathered=2 * waiting + size * shape.embedding // ranks),
                Usage(gathered=2 * root + root // ranks, activations=saved),
            ]
        else:  # Each gradient is added to the earlier ones at once, but a tied head's must wait.
            waiting = size * head * shape.tied
            moments = [
                Usage(gathered=waiting + size * trained // 2, activations=working),
                Usage(gathered=2 * waiting + size * min(outer, shape.embedding)),
            ]

        # A stage runs so many more forward passes before its first backward pass.
        ahead = min(self.layout.pipeline - self.stage, batch.in_round) - 1
        neighbours = (self.stage > 0) + (self.stage < self.layout.pipeline - 1)
        others = ahead * (saved + hidden) + neighbours * batch.in_round * hidden
        others += (_TOP_K_COPIES + batch.in_round - 1) * batch.scored * batch.top_k_bytes
        fullest = max(in_head, *moments, Usage(gathered=root, activations=in_tower), key=sum)
        kept = self._kept_blocks
        return fullest.plus(Usage(gradients=self.gradients, gathered=kept, activations=others))

    @property
    def uses_fsdp(self) -> bool:
        """It is left out where there is nothing to gather or cast."""
        casts = self.trainable and self.itemsize < FLOAT32
        return (self.ranks > 1 or casts) and not self.holds_whole_layers

    @property
    def _float32_shards(self) -> int:
        return ceil_div(FLOAT32 * self.trained_parameters, self.ranks)

    @property
    def _in_own_layers(self) -> int:
        """Count the parameters that this rank computes with."""
        return self.shape.root // self.layout.tensor + self.shape.layers * self.shape.block

    @property
    def _adapters_in_block(self) -> int:
        return self.shape.adapters // self.shape.layers

    @property
    def _root_bytes(self) -> int:
        if self.holds_whole_layers:  # Tensor ranks divide the head's tokens, and so gather it.
            return self.itemsize * self.shape.head * (self.layout.tensor > 1)
        return self.itemsize * self.shape.root * self.uses_fsdp

    @property
    def _block_bytes(self) -> int:
        return self.itemsize * (self.shape.block + self._adapters_in_block) * self.uses_fsdp

    @property
    def _kept_blocks(self) -> int:
        if self.holds_whole_layers:
            return self.itemsize * self._in_own_layers
        return self.shape.layers * self._block_bytes * ("gathered" in self.keeps)

    @property
    def _root_in_transit(self) -> int:
        """An all-gather fills a buffer, from which the parameters are then copied."""
        return self._root_bytes * (self.ranks > 1 and self.uses_fsdp)

    @property
    def _block_in_transit(self) -> int:
        experts = self.itemsize * self.shape.expert_block * self.uses_fsdp
        rest = (self._block_bytes - experts) * (self.ranks > self.layout.tensor)
        return rest + experts * (self.ranks > self.layout.expert)

    def _saved_by_norms(self, width: int) -> int:
        """The float32 input, and the normalised values if the norm's weight needs a gradient."""
        return width * (FLOAT32 + self.itemsize * self.trains_all)

    def _saved_by_layers(self, batch: Microbatch) -> tuple[int, int]:
        """Count what a layer keeps for the backward pass: on average, and at most."""
        shape = self.shape
        mlp = (
            shape.width  # The input.
            + 4 * shape.mlp_width  # Gate, activation, up, and their product.
            + 2 * shape.routed_width  # Each expert's input and output.
        ) * (self.itemsize * batch.tokens)
        parts = self._saved_by_attention(batch), self._saved_by_recurrence() * batch.tokens, mlp
        norms = self._saved_by_norms(shape.norm_width) * batch.tokens
        if shape.plain_norms:  # Fused, they keep only their input.
            norms = self.itemsize * shape.norm_width * batch.tokens
        mean = sum(share * part for share, part in zip(shape.shares, parts, strict=True))
        return norms + int(mean), norms + int(max(mean, max(parts[:2]) + mlp))

    def _saved_by_attention(self, batch: Microbatch) -> int:
        shape = self.shape
        in_blocks = self.kernel == "cpu_sdpa" and shape.softmax == "plain"
        sdpa = self.kernel.endswith("sdpa") and not in_blocks
        repeats_keys = self.kernel == "cuda_sdpa" or shape.softmax == "eager"
        # The input, the queries, the outputs, and the outputs joined.
        per_token = shape.width + (3 if sdpa else 2) * shape.query_width
        # Sequence ranks divide the key heads, and repeat them if there are too few.
        sequence = self.layout.sequence
        kv_width = shape.kv_width * sequence // math.gcd(shape.kv_heads, sequence)
        per_key = 2 * (shape.query_width if repeats_keys else kv_width)
        keys = batch.tokens if in_blocks else batch.keys
        saved = self.itemsize * (per_token * batch.tokens + per_key * keys)
        if shape.softmax == "eager":
            halves = 2 if self.itemsize < FLOAT32 else 1
            saved += self._attention_weights(batch) * (FLOAT32 + halves * self.itemsize)
        return saved

    def _saved_by_recurrence(self) -> int:
        """Count the bytes for each token."""
        channels, heads, key, value = self.shape.recurrence
        if not channels:
            return 0
        scan = self.itemsize * (2 * key + value + CHUNK_TOKENS)
        if self.kernel.endswith("sdpa"):  # PyTorch's scan keeps every product, and many states.
            scan = FLOAT32 * (8 * key + 3 * value + 5 * CHUNK_TOKENS + key * value // CHUNK_TOKENS)
        gated_norm = 3 * (FLOAT32 + self.itemsize) * value
        convolution = (2 if heads else 6) * channels  # Alone, it lies between two gates.
        return self.itemsize * (self.shape.width + convolution) + heads * (scan + gated_norm)

    def _attention_weights(self, batch: Microbatch) -> int:
        return self.shape.heads * batch.tokens * batch.longest

    def _masks(self, batch: Microbatch) -> int:
        """Count what attention needs once for all layers: masks, or one block's scores."""
        fused = {"with_sinks": ("flash", "varlen"), "capped": ("flash",)}
        if self.kernel not in fused.get(self.shape.softmax, [self.kernel]):
            pairs = min(QUERIES_PER_BLOCK, batch.longest) * batch.longest
            return 4 * FLOAT32 * pairs * self.shape.heads // self.layout.sequence
        masked = self.kernel.endswith("sdpa") and batch.keys > batch.tokens
        queries = batch.scored * self.layout.sequence * self.layout.tensor
        return self.itemsize * queries * batch.longest if masked else 0

    def _kept_logits(self, batch: Microbatch) -> int:
        keeps = "logits" in self.keeps and self.shape.head > 0
        return self.itemsize * batch.scored * self.shape.vocabulary * keeps

    def _logits(self, batch: Microbatch, backward: bool = False) -> int:
        if not self.shape.head:
            return 0
        chunk = min(batch.head_chunk, batch.scored)
        # Logits and one temporary. Half precision adds a float32 copy, and the slice's gradient.
        further = FLOAT32 + self.itemsize * backward
        copies = self.itemsize + FLOAT32 + further * (self.itemsize < FLOAT32)
        return chunk * self.shape.vocabulary * copies


def trainer_memory(
    job: Job, role: str, stage: int | None = None, keeps: tuple[Kept, ...] = ()
) -> TrainerMemory:
    """Describe a role's memory on a rank. With no `stage`, the rank holds the whole model."""
    layout = ParallelDims() if stage is None else job.layout_of(role)
    return TrainerMemory(
        shape=job.shapes[role].on_rank(layout, stage or 0),
        layout=layout,
        stage=stage or 0,
        ranks=1 if stage is None else job.ranks_of(role) // (layout.replicas * layout.pipeline),
        itemsize=job.itemsize,
        trainable=job.trains(role),
        adamw=job.recipe.train.optimizer == "adamw",
        kernel=_kernel(job),
        keeps=keeps if job.trains(role) else (),
        holds_whole_layers=job.trainer_of(role).holds_whole_layers,
    )


def top_k_bytes(job: Job) -> int:
    """Count the int32 ids and float32 log-probabilities that a teacher gives to each token."""
    return 2 * FLOAT32 * job.recipe.teacher.top_k


def hardest_microbatches(job: Job, role: str, token_limit: int, chunk: int) -> list[Microbatch]:
    """Prompt tokens cost gathered keys and response tokens cost logits, so the fullest micro-batch
    has the fewest prompt tokens, the most, or the most that still leave one chunk of logits."""
    workload, layout = job.workload, job.layout_of(role)
    longest, groups, size = workload.row_tokens, job.groups_per_rank(role), workload.group_size
    packs, rows = job.shapes[role].packs, min(groups * size, max(1, token_limit // longest))
    pieces = len(workload.pieces_of_group(token_limit)) if packs else ceil_div(size, rows)
    in_round = min(MICROBATCHES_PER_STAGE * layout.pipeline, max(layout.pipeline, groups * pieces))
    rest = longest, chunk, in_round, top_k_bytes(job) if role in ("policy", "teacher") else 0
    if not (packs or workload.from_data):
        return [Microbatch(rows * longest, rows * longest, rows * workload.response_tokens, *rest)]
    # What is above the limit and cannot be cut gets a micro-batch to itself.
    tokens = max(workload.least_tokens, min(token_limit, groups * workload.group_tokens))
    own, shares = ceil_div(tokens, layout.sequence), packs and workload.shares_prompts

    def microbatch(shared: int, scored: int) -> Microbatch:
        keys = ceil_div(tokens + shares * size * shared, layout.sequence)
        return Microbatch(own, keys, ceil_div(min(own, scored), layout.tensor), *rest)

    if workload.from_data:  # `Packer` allows a micro-batch no more keys than this.
        return [microbatch(tokens, tokens)]
    fewest = max(0, tokens - groups * size * workload.response_tokens)
    prompt = longest if job.recipe.environment.has_agent else workload.prompt_tokens
    most = min(groups * prompt, tokens * prompt // (prompt + size))
    return [
        microbatch(prompts, tokens - prompts)
        for prompts in {fewest, max(fewest, most), max(fewest, min(most, tokens - chunk))}
    ]


def _kernel(job: Job) -> Kernel:
    """Predict the choice of `selection.attention_kernel_for`."""
    if not job.on_gpu:
        return "cpu_sdpa"
    # Float16 is asked of an absent GPU when it is too old for bfloat16, and so for flash attention.
    old = job.dtype == "float16" if job.hypothetical else not job.hardware.bfloat16
    if old or job.dtype == "float32":
        return "cuda_sdpa"
    return "flash" if job.has_flash_attn else "varlen"
