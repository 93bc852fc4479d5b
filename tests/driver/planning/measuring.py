"""The plan's figures beside those of the real trainer, on real tensors and on fake ones."""

import contextlib
import gc
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import DeviceMesh
from torch.profiler import ProfilerActivity, profile, record_function
from torch.testing._internal.distributed.fake_pg import FakeStore

from hybridrl.algorithms.supervised import SupervisedAlgorithm
from hybridrl.backends.fsdp.model import ShardedModel
from hybridrl.backends.fsdp.trainer import FsdpTrainer
from hybridrl.backends.hf.family import Packing
from hybridrl.backends.hf.lora import Lora
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.selection import TRAINERS
from hybridrl.backends.trainer import OptimizerConfig, RuntimeConfig
from hybridrl.backends.training import attention, trainer
from hybridrl.backends.training.packing import Packer
from hybridrl.core.balancing import into_microbatches
from hybridrl.core.batch import Batch
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.episode import Episode
from hybridrl.core.sampling import SamplingParams
from hybridrl.driver.planning import Hardware, make_plan
from tests.backends.fsdp.cases import PlainObjective

CPU = torch.device("cpu")
LARGE_HOST = Hardware("cpu", 1, 2**40, False, 2**40)
PHASES = ("reference scores", "policy backward", "policy step")


def against_allocator(folder, settings, prompt, lengths=None):
    """{phase: (planned, measured)} in bytes, from every allocation of a real update on this rank.

    The plan is told `prompt`. The rows have the `lengths` of prompt and response, or the longest.
    """
    recipe, source, plan = _plan(folder, settings, prompt)
    rows = _rows(recipe, plan, *lengths or (prompt, recipe.rollout.max_new_tokens))
    return _beside(plan, _allocated(recipe, source, plan.choices, attention.sdpa_kernel, rows))


def against_allocator_on_data(folder, settings, longest, lengths):
    """The same for a supervised update, on rows of these `lengths` that train all their tokens."""
    recipe, source, plan = _plan(folder, settings, 0, longest)
    size, draws = len(lengths) // recipe.train.rows_per_step, torch.Generator().manual_seed(0)
    rows = [
        Episode.of(
            torch.randint(32, (length,), generator=draws).numpy(),
            [False] + [True] * (length - 1),
            group=row // size,
        )
        for row, length in enumerate(lengths)
    ]
    ones = torch.ones(sum(lengths))
    batch = Batch.of(rows).with_tokens(loss_weight=ones, reference_sum=ones.double())
    return _beside(plan, _allocated(recipe, source, plan.choices, attention.sdpa_kernel, batch))


def _allocated(*arguments):
    gc.collect()  # An earlier model, freed later, would count against this one.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        for phase, work in _phases(*arguments):
            with record_function(phase):
                work()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    spans = {e.name(): range(e.start_ns(), e.end_ns()) for e in events if e.name() in PHASES}
    peaks, held = dict.fromkeys(spans, 0), 0
    for event in events:
        if event.name() == "[memory]":
            held += event.nbytes()
            for phase, span in spans.items():
                if event.start_ns() in span:
                    peaks[phase] = max(peaks[phase], held)
    return peaks


def against_tracker(folder, settings, prompt, lengths=None):
    """The same from PyTorch's memory tracker, for rank 0 of GPUs that are not there."""
    recipe, source, plan = _plan(folder, settings, prompt)
    rows = _rows(recipe, plan, *lengths or (prompt, recipe.rollout.max_new_tokens))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=plan.choices.devices)
    with _without_values(rows, plan.choices), FakeTensorMode(allow_non_fake_inputs=True):
        peaks = _tracked(recipe, source, plan.choices, attention.varlen_kernel, rows)
    dist.destroy_process_group()
    return _beside(plan, peaks)


def against_real_ranks(folder, settings, prompt):
    """The tracker on real tensors, since the profiler follows one thread and gloo has its own."""
    recipe, source, plan = _plan(folder, settings, prompt)
    rows = _rows(recipe, plan, prompt, recipe.rollout.max_new_tokens)
    return _beside(plan, _tracked(recipe, source, plan.choices, attention.sdpa_kernel, rows))


def against_real_ranks_each(cases, prompt):
    """Starting ranks is the cost, so one set measures many."""
    return [against_real_ranks(folder, settings, prompt) for folder, settings in cases]


def _tracked(*arguments):
    peaks, held = {}, []
    for phase, work in _phases(*arguments, held):
        if phase == "policy step":
            work()  # DTensor first tries each operator on whole fakes, which would count.
        tracker = _Tracker()
        tracker.track_external(*held)
        with tracker:
            work()
        peaks[phase] = tracker.get_tracker_snapshot("peak")[CPU]["Total"]
    return peaks


class _Tracker(MemTracker):
    """Its hooks sort memory by module, and refuse a second micro-batch. The total needs none."""

    def _pre_fw_hook(self, *arguments):
        pass

    _post_fw_hook = _pre_bw_hook = _post_bw_hook = _pre_fw_hook

    def _update_peak_stats(self, state):
        for device, now in self._curr_mem_snap.items():
            if now["Total"] > self._peak_mem.get(device, 0):
                self._peak_mem[device], self._peak_mem_snap[device] = now["Total"], dict(now)


def _plan(folder, settings, prompt, longest_row=0):
    recipe = Recipe.load(["train.offload=none", *settings])
    rank = recipe.model.lora_rank
    source = ModelSource(folder, lora=Lora(rank, rank) if rank else None)
    sources = {"policy": source, "reference": source}
    return (
        recipe,
        source,
        make_plan(recipe, sources, prompt, {}, LARGE_HOST, longest_row=longest_row),
    )


def _rows(recipe, plan, prompt, response):
    """The same on every rank, as ranks that share a pass need."""
    rollout, rows, draws = recipe.rollout, [], torch.Generator().manual_seed(0)
    sets = plan.choices.layout.data(plan.choices.devices)
    for _ in range(-(-rollout.prompts_per_step // sets)):
        shared = torch.randint(32, (prompt,), generator=draws)
        for _ in range(rollout.group_size):
            tokens = torch.cat([shared, torch.randint(32, (response,), generator=draws)])
            rows.append(Episode.of(tokens.numpy(), [False] * prompt + [True] * response))
    return Batch.of(rows)


def _phases(recipe, source, choices, kernel, rows, held=None):
    """Yields each phase's work. `held` is filled with the tensors that exist before it."""
    held = [] if held is None else held
    config = RuntimeConfig(
        CPU,
        getattr(torch, choices.dtype),
        tokens_per_microbatch=choices.tokens_per_microbatch,
        tokens_per_head_chunk=choices.tokens_per_head_chunk,
        recomputed_layers=choices.recomputed_layers,
        keeps=choices.keeps,
        share_prompts="share_prompts" not in recipe.run.savings_off,
        layout=choices.layout,
    )
    optimizer = OptimizerConfig(recipe.train.optimizer)
    policy = TRAINERS[choices.backend].start(source, config, optimizer, kernel, None)
    if not isinstance(policy, FsdpTrainer):  # Only the allocator can follow its buffers.
        objective = PlainObjective(lambda x, _: (x.logprobs.sum(), {}), sampling=SamplingParams())
        yield "policy backward", lambda: policy.forward_backward(rows, objective)
        return
    held += policy.model.tensors.values()
    held += [each for state in policy.state()["optimizer"].values() for each in state.values()]
    if recipe.algorithm.kl_coef:
        reference = FsdpTrainer(source, config, None, kernel)
        held += reference.model.tensors.values()
        yield "reference scores", lambda: reference.forward(rows, SamplingParams())
    objective = PlainObjective(
        lambda output, _: (output.logprobs.sum(), {}), sampling=SamplingParams()
    )
    if recipe.is_supervised:
        objective = SupervisedAlgorithm(recipe.algorithm).objective
    yield "policy backward", lambda: policy.forward_backward(rows, objective)
    held += [each.grad for each in policy.optimizer.parameters.values()]
    yield "policy step", lambda: policy.optimizer.step(1e-6, 2.0)


@contextlib.contextmanager
def _without_values(rows, choices):
    """Stand in for the trainer's few lines that read a tensor's values, which fakes lack."""
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    limit = choices.tokens_per_microbatch
    packer = Packer(rows, {"input_ids": rows["tokens"]}, Packing.SHARED_PREFIXES, limit)
    fullest = packer.pack(max(into_microbatches(packer.sizes, limit, 1e9), key=len), CPU)
    stand_in = mock.Mock(pack=lambda *_: fullest, batch_order=lambda: slice(None))
    with (
        mock.patch.object(FsdpTrainer, "microbatches", return_value=(stand_in, [[0], [0]])),
        mock.patch.object(ShardedModel, "_load", return_value=[]),
        mock.patch.object(ShardedModel, "_choose_packing", return_value=Packing.SHARED_PREFIXES),
        mock.patch.object(DeviceMesh, "from_group", return_value=mesh),
        mock.patch.object(trainer, "_summed_over_ranks"),
    ):
        yield


def _beside(plan, peaks):
    """The engine is another process, so its part is left out."""
    phases = plan.placements[0].phases
    return {
        phase: (phases[phase]._replace(engine=0, kv_cache=0).total, measured)
        for phase, measured in peaks.items()
    }
