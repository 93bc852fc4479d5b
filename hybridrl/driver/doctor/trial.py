"""A real run on a tiny random model, with everything that a large one would use."""

import shutil
import tempfile
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from hybridrl.backends.selection import ENGINES, TRAINERS, USUAL_TRAINER
from hybridrl.cluster.worker import Worker
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.errors import HybridRLError, RunError
from hybridrl.core.resolved import ResolvedConfig
from hybridrl.driver.planning import local_hardware
from hybridrl.driver.planning.arrangement import generator_sizes
from hybridrl.driver.planning.checks import allowed_engines
from hybridrl.driver.run import Run
from hybridrl.driver.train import train
from hybridrl.outputs.monitoring.diagnoses import GAP_LIMITS

_WORDS = [f"w{index}" for index in range(64)]


def trial(overrides: list[str]) -> str:
    """Train a tiny model, and again with each setting that asks more of this machine.

    Those are a replica that spans two GPUs, and any installed engine or trainer that is not the
    default.
    """
    choices, has_pairs, found = _short_run(overrides)
    on_gpus = ENGINES[choices.engine].has_tensor_parallel and choices.device_type == "cuda"
    recipe, others = Recipe.load(overrides), []
    rollout = recipe.rollout
    can_span = has_pairs and generator_sizes(rollout)[1] % 2 == 0
    if on_gpus and can_span and "tensor_parallel" not in rollout.model_fields_set:
        others.append("rollout.tensor_parallel=2")
    for name in allowed_engines(rollout)[0]:
        if name != choices.engine and ENGINES[name].version() and not ENGINES[name].is_automatic():
            others.append(f"rollout.engine={name}")
    # Another trainer may lack what the user has asked of the model or of training.
    is_particular = recipe.train.model_fields_set or recipe.model.model_fields_set
    for name, trainer in TRAINERS.items():
        if trainer is not USUAL_TRAINER and not (is_particular or trainer.why_unavailable()):
            others.append(f"train.backend={name}")
    for setting in others:
        try:
            _short_run([*overrides, setting])
        except RunError as error:
            raise RunError(f"A first run works, but {setting} does not: {error}") from None
    return "; ".join([found, *(f"{setting} works too" for setting in others)])


def _short_run(overrides: list[str]) -> tuple[ResolvedConfig, bool, str]:
    """Sum over all ranks, then do three rounds of wake, reshard, sample, sleep, compare and train.

    Returns the plan's choices, whether each node's devices can be paired, and what was found.
    """
    folder, found = Path(tempfile.mkdtemp(prefix="hybridrl-doctor-")), []
    _save_model(folder / "tiny")
    hardware = local_hardware()
    settings = {
        "model.path": folder / "tiny",
        "data": {
            "train": [{"prompt": " ".join(_WORDS[i:])} for i in range(8)],
            "chat_template": "plain",
        },
        "reward": _arbitrary,
        "rollout": {
            "prompts_per_step": 8,
            "group_size": 4,
            "max_new_tokens": 16,
            "bucket_size": "64KiB",
        },
        "train": {"steps": 3, "lr": 1e-2, "offload": "all", "recomputed_layers": 1},
        "cluster": {"devices": hardware.count, "max_restarts": 0, "timeout_s": 120},
        "run.dir": folder / "run",
    }

    def loop(run: Run) -> None:
        ranks, choices, gaps = len(run.policy), run.choices, []
        if run.policy.broadcast(_count_ranks).result() != [ranks] * ranks:
            raise RunError("A collective gave a wrong sum. Try NCCL_P2P_DISABLE=1.")
        for step in run.remaining_steps():
            batch = run.algorithm.with_advantages(run.rollouts.next_batch())
            stats = run.update(batch, step)
            run.record(step, batch, stats)
            gaps.append(stats["logprob_gap"])
        if max(gaps) > GAP_LIMITS[choices.dtype] / 5:
            raise RunError(f"Sampler and trainer differ by {max(gaps):.2g} a token.")
        said = (
            f"a collective on {ranks} {choices.device_type} device(s), and 3 rounds of reshard, "
            f"sleep and wake with {choices.engine}; logprob_gap at most {max(gaps):.0e}"
        )
        counts = list(run.policy.resource_pool.devices_per_node.values())
        has_pairs = counts[0] > 1 if len(counts) == 1 else not any(n % 2 for n in counts)
        found.append((choices, has_pairs, said))

    try:
        train(Recipe.load(settings, overrides), loop)
    except HybridRLError as error:
        raise RunError(
            f"{error}\nThe workers' logs are in {folder / 'run/logs'}. To tell the engine from the "
            "trainer, try: hybridrl doctor rollout.engine=transformers. To tell NCCL from either, "
            "try: hybridrl doctor cluster.devices=1."
        ) from None
    shutil.rmtree(folder)
    return found[0]


def _arbitrary(response: str) -> float:
    return zlib.crc32(response.encode()) / 2**32


def _count_ranks(worker: Worker) -> int:
    total = torch.ones((), device=worker.device)
    dist.all_reduce(total)
    return int(total)


def _save_model(folder: Path) -> None:
    transformers.utils.logging.disable_progress_bar()
    config = transformers.LlamaConfig(
        vocab_size=len(_WORDS),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=8,
        head_dim=64,
        max_position_embeddings=256,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(_WORDS)}, _WORDS[0]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
