"""The tensors of one model on one trainer rank. It follows what `training/` and FSDP2 allocate."""

from dataclasses import dataclass
from typing import Literal

from hybridrl.planning.job import TRAINED_ROLES, Job
from hybridrl.planning.shape import Shape
from hybridrl.planning.units import ceil_div
from hybridrl.planning.usage import Usage

FLOAT32 = 4
Kernel = Literal["flash", "varlen", "cuda_sdpa", "cpu_sdpa"]


@dataclass(frozen=True)
class Microbatch:
    tokens: int
    keys: int
    """More than `tokens`, since a shared prompt's keys are gathered for each response."""
    scored: int
    longest: int
    head_chunk: int


@dataclass(frozen=True)
class TrainerMemory:
    shape: Shape
    ranks: int
    itemsize: int
    trainable: bool
    adamw: bool
    kernel: Kernel

    @property
    def trains_all(self) -> bool:
        return self.trainable and not self.shape.adapters

    @property
    def trained_parameters(self) -> int:
        return (self.shape.adapters or self.shape.parameters) if self.trainable else 0

    @property
    def weights(self) -> int:
        frozen = 0 if self.trains_all else self.shape.parameters
        return ceil_div(frozen * self.itemsize, self.ranks) + self.gradients

    @property
    def gradients(self) -> int:
        return ceil_div(FLOAT32 * self.trained_parameters, self.ranks)

    @property
    def moments(self) -> int:
        return 2 * self.gradients if self.adamw else 0

    def scoring(self, batch: Microbatch) -> Usage:
        """What a pass without gradients adds to the weights."""
        root, block = self.itemsize * self.shape.root, self._block_bytes
        hidden = self.itemsize * self.shape.width * batch.tokens
        layer = forward_bytes(self.shape, batch.tokens, self.itemsize) + self._masks(batch)
        if not self.shape.packs:
            layer += self._attention_weights(batch) * 2 * FLOAT32
        moments = (
            Usage(gathered=root + self._in_transit(root)),
            Usage(gathered=root + block + 2 * self._in_transit(block), activations=layer),
            Usage(gathered=root, activations=hidden + self._logits(batch)),
        )
        return max(moments, key=sum)

    def backward(self, batch: Microbatch, checkpointed_layers: int) -> Usage:
        """What a forward and backward pass adds, with earlier micro-batches' gradients present."""
        shape, size = self.shape, self.itemsize
        root, block = size * shape.root, self._block_bytes
        hidden = size * shape.width * batch.tokens
        layer = self._saved_by_layer(batch)
        recomputed = min(checkpointed_layers, shape.layers)
        saved = (shape.layers - recomputed) * layer + recomputed * hidden + self._masks(batch)
        prefetched = self._in_transit(block)

        head = shape.head if self.trains_all else 0
        # The head's gradient is summed in float32, from products in the compute type.
        summing_head = head * (FLOAT32 + (size if size < FLOAT32 else 0))
        last_norm = self._saved_by_norms(shape.width) * batch.tokens
        states = size * shape.width * batch.scored
        before_head = Usage(
            gathered=root, activations=saved + last_norm + states + self._logits(batch)
        )
        in_head = Usage(
            gathered=root + summing_head + prefetched,
            activations=saved + last_norm + 2 * states + self._logits(batch, backward=True),
        )

        trained = shape.block if self.trains_all else shape.adapters // shape.layers
        # A layer's float32 gradient waits for its reduction while the next layer's is computed.
        waiting = size * head + FLOAT32 * trained
        top = saved + (layer if recomputed == shape.layers else 0)
        in_layer = Usage(
            gathered=root + block + prefetched + waiting + size * trained // 2,
            activations=top + 2 * hidden + 2 * size * shape.mlp_width * batch.tokens,
        )
        after_layer = Usage(
            gathered=root + prefetched + waiting + size * trained + FLOAT32 * trained // self.ranks,
            activations=top - layer + hidden,
        )

        outer = shape.root if self.trains_all else 0
        reducing = FLOAT32 * outer + max(size * outer, FLOAT32 * outer // self.ranks)
        # A tied weight's two gradients and their sum exist together.
        embedding = root + size * (outer + 2 * head * shape.tied) + FLOAT32 * trained
        at_end = Usage(gathered=max(reducing, embedding, root + self._in_transit(root)))

        fullest = max(before_head, in_head, in_layer, after_layer, at_end, key=sum)
        return fullest._replace(gradients=self.gradients)

    @property
    def _block_bytes(self) -> int:
        return self.itemsize * (self.shape.block + self.shape.adapters // self.shape.layers)

    def _in_transit(self, size: int) -> int:
        """An all-gather fills a buffer, from which the parameters are then copied."""
        return size if self.ranks > 1 else 0

    def _saved_by_norms(self, width: int) -> int:
        """The float32 input, and the normalised values if the norm's weight needs a gradient."""
        return width * (FLOAT32 + self.itemsize * self.trains_all)

    def _saved_by_layer(self, batch: Microbatch) -> int:
        shape = self.shape
        sdpa = self.kernel.endswith("sdpa")
        repeats_keys = self.kernel in ("varlen", "cuda_sdpa") or not shape.packs
        per_token = (
            2 * shape.width  # The inputs of attention and of the MLP.
            + (3 if sdpa else 2) * shape.query_width  # Queries, outputs, and the outputs joined.
            + 4 * shape.mlp_width  # Gate, activation, up, and their product.
            + 2 * shape.experts_per_token * shape.width  # Each expert's input and output.
        )
        per_key = 2 * (shape.query_width if repeats_keys else shape.kv_width)
        saved = self.itemsize * (per_token * batch.tokens + per_key * batch.keys)
        saved += self._saved_by_norms(shape.norm_width) * batch.tokens
        if not shape.packs:
            halves = 2 if self.itemsize < FLOAT32 else 1
            saved += self._attention_weights(batch) * (FLOAT32 + halves * self.itemsize)
        return saved

    def _attention_weights(self, batch: Microbatch) -> int:
        return self.shape.heads * batch.tokens**2

    def _masks(self, batch: Microbatch) -> int:
        masked = self.kernel.endswith("sdpa") and batch.keys > batch.tokens
        return self.itemsize * batch.scored * batch.longest if masked else 0

    def _logits(self, batch: Microbatch, backward: bool = False) -> int:
        if not self.shape.head:
            return 0
        if not self.shape.packs:
            rows = self.itemsize * batch.tokens + 4 * FLOAT32 * batch.scored
            return rows * self.shape.vocabulary
        chunk = min(batch.head_chunk, batch.scored)
        # Logits and log-probabilities. Half precision adds a float32 copy of the logits, and the
        # chunk's gradient or the last chunk's copy.
        further = FLOAT32 + (self.itemsize if backward else FLOAT32 * (batch.scored > chunk))
        copies = self.itemsize + FLOAT32 + further * (self.itemsize < FLOAT32)
        return chunk * self.shape.vocabulary * copies


def forward_bytes(shape: Shape, tokens: int, itemsize: int) -> int:
    """The fullest moment of a layer that saves nothing, which is inside its MLP."""
    widths = (4 + 2 * shape.experts_per_token) * shape.width + 3 * shape.mlp_width
    return itemsize * widths * tokens


def trainer_memory(job: Job, role: str) -> TrainerMemory:
    return TrainerMemory(
        shape=job.shapes[role],
        ranks=job.ranks_of(role),
        itemsize=job.itemsize,
        trainable=role in TRAINED_ROLES,
        adamw=job.recipe.train.optimizer == "adamw",
        kernel=_kernel(job),
    )


def hardest_microbatches(job: Job, role: str, token_limit: int, chunk: int) -> list[Microbatch]:
    """Prompt tokens cost gathered keys and response tokens cost logits, so the fullest micro-batch
    has the fewest prompt tokens, the most, or the most that still leave one chunk of logits."""
    longest, rollout = job.trajectory_tokens, job.recipe.rollout
    if not job.shapes[role].packs:
        return [Microbatch(longest, longest, rollout.max_new_tokens, longest, chunk)]
    groups, size = job.groups_per_rank(role), rollout.group_size
    # A trajectory above the limit gets a micro-batch to itself.
    tokens = max(longest, min(token_limit, groups * job.group_tokens))
    shares = job.shares_prompts and size > 1 and role != "reward_model"
    fewest = max(0, tokens - groups * size * rollout.max_new_tokens)
    most = min(groups * job.prompt_tokens, tokens * job.prompt_tokens // (job.prompt_tokens + size))
    return [
        Microbatch(tokens, tokens + shares * size * prompts, tokens - prompts, longest, chunk)
        for prompts in {fewest, max(fewest, most), max(fewest, min(most, tokens - chunk))}
    ]


def _kernel(job: Job) -> Kernel:
    """As `backend.attention_kernel_for` will choose."""
    if not job.on_gpu:
        return "cpu_sdpa"
    # Float16 is asked of an absent GPU when it is too old for bfloat16, and so for flash attention.
    old = job.dtype == "float16" if job.hypothetical else not job.hardware.bfloat16
    if old or job.dtype == "float32":
        return "cuda_sdpa"
    return "flash" if job.has_flash_attn else "varlen"
