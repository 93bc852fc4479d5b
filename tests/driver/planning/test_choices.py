"""What `auto` comes to."""

from dataclasses import replace

import pytest

from tests.driver.planning.shapes import GIB, H100_NODE, L4, LAPTOP, PLAIN, T4

SMOL = "SmolLM2-135M"
STEP = "rollout.prompts_per_step=4 rollout.max_new_tokens=128"
SMOL_TOKEN_BYTES = 2 * 30 * 3 * 64 * 4
LARGE_CACHE = "rollout.kv_cache=14GiB"  # Only generation then needs the optimizer to leave.
ALL = ("optimizer", "gathered", "logits")


@pytest.mark.parametrize(
    ("prompt", "settings", "tokens"),
    [
        (100, "", 1280),
        (1000, "", 999 + 8 * 129),
        (1000, "rollout.max_new_tokens=256", 1280),
        (1000, "run.savings_off=share_prompts", 1280),
        (1000, "rollout.max_new_tokens=1000", 2000),
        (1000, "train.tokens_per_microbatch=77", 77),
    ],
)
def test_cpu_microbatch_grows_only_to_hold_a_group(plan_of, prompt, settings, tokens):
    choices = plan_of(SMOL, f"{STEP} {settings}", prompt).choices
    assert choices.tokens_per_microbatch == tokens
    assert (choices.recomputed_layers, choices.offload) == (0, "none")


def test_ten_times_the_prompts_barely_raises_the_trainers_peak(plan_of):
    settings = f"{STEP} rollout.engine=transformers rollout.kv_cache={8 * 228 * SMOL_TOKEN_BYTES}"
    few, many = (plan_of(SMOL, f"{settings} rollout.prompts_per_step={n}", 100) for n in (4, 40))
    assert few.choices == many.choices
    assert many.peak_bytes_per_device < 1.15 * few.peak_bytes_per_device


@pytest.mark.parametrize(
    ("settings", "on", "copies"),
    [
        ("", LAPTOP, 2),
        ("rollout.engine=transformers", LAPTOP, 1),
        ("model.dtype=float32", L4, 1),
    ],
)
def test_vllm_on_a_cpu_holds_a_packed_copy_of_the_weights(plan_of, settings, on, copies):
    usage = plan_of(SMOL, f"{STEP} {settings}", 100, on=on).placements[0].phases["generate"]
    assert usage.engine == pytest.approx(copies * 4 * 134_515_008, rel=1e-3)


def test_a_small_host_gets_leaner_choices_but_no_offload(plan_of):
    plan = plan_of(SMOL, STEP, 1000, on=replace(LAPTOP, host_bytes=int(6.5 * GIB)))
    assert plan.fits
    assert plan.choices.recomputed_layers > 0
    assert plan.choices.offload == "none"


def test_cpu_devices_share_the_hosts_memory(plan_of):
    plan = plan_of(SMOL, f"{STEP} cluster.devices=32", 100)
    assert plan.peak_bytes_per_device < LAPTOP.host_bytes
    assert not plan.fits
    assert "host memory" in plan.shortfall()


def test_ample_memory_needs_no_recomputing_or_offload(plan_of):
    choices = plan_of("Qwen2.5-0.5B", on=H100_NODE).choices
    assert (choices.devices, choices.dtype, choices.engine) == (8, "bfloat16", "vllm")
    assert (choices.recomputed_layers, choices.offload) == (0, "none")
    assert (choices.tokens_per_microbatch, choices.bucket_bytes) == (16384, 2**28)


def test_no_more_layers_are_recomputed_than_memory_requires(plan_of):
    settings = f"{PLAIN} cluster.devices=4 train.tokens_per_microbatch=8192 train.offload=none"
    layers = plan_of("Qwen2.5-7B", settings, on=H100_NODE).choices.recomputed_layers
    assert 0 < layers < 28
    fewer = f"{settings} train.recomputed_layers={layers - 1}"
    assert not plan_of("Qwen2.5-7B", fewer, on=H100_NODE).fits


def test_a_long_shared_prompt_keeps_its_group_whole_at_the_cost_of_recomputing(plan_of):
    choices = plan_of("Qwen2.5-7B", "rollout.max_new_tokens=256", 8000, on=H100_NODE).choices
    assert choices.tokens_per_microbatch >= 7999 + 8 * 257
    assert choices.recomputed_layers > 0


def test_offload_goes_no_further_than_memory_requires(plan_of):
    ppo = "algorithm.name=ppo algorithm.kl_coef=0.1 reward_model.path=judge"
    levels = ["none", "optimizer", "all"]
    for devices, level in ((8, "none"), (4, "optimizer"), (2, "all")):
        settings = f"{PLAIN} {ppo} cluster.devices={devices}"
        plan = plan_of("Qwen2.5-7B", settings, on=H100_NODE)
        assert (plan.fits, plan.choices.offload) == (True, level)
        settings += f" train.tokens_per_microbatch={plan.choices.tokens_per_microbatch}"
        settings += f" train.recomputed_layers={plan.choices.recomputed_layers}"
        for less in levels[: levels.index(level)]:
            assert not plan_of("Qwen2.5-7B", f"{settings} train.offload={less}", on=H100_NODE).fits


def test_cache_is_what_a_step_can_fill(plan_of):
    # 100 + 128 tokens are 8 blocks of 32. The 8 responses to each of 4 prompts share 3 of them.
    blocks = 4 * (3 + 8 * 5) + 1
    assert plan_of(SMOL, STEP, 100).choices.kv_cache_bytes == blocks * 32 * SMOL_TOKEN_BYTES
    unshared = plan_of(SMOL, f"{STEP} run.savings_off=share_prompts", 100).choices
    assert unshared.kv_cache_bytes == (32 * 8 + 1) * 32 * SMOL_TOKEN_BYTES


def test_cache_and_longest_sequence_cover_evaluation(plan_of):
    choices = plan_of(SMOL, f"{STEP} data.eval=test.jsonl eval.max_new_tokens=412", 100).choices
    assert (choices.max_tokens, choices.max_sequences) == (512, 32)
    assert choices.kv_cache_bytes == (32 * 16 + 1) * 32 * SMOL_TOKEN_BYTES


def test_transformers_engine_decodes_as_much_of_a_step_as_its_cache_holds(plan_of):
    settings = f"{STEP} rollout.engine=transformers"
    choices = plan_of(SMOL, settings, 100).choices
    assert (choices.max_sequences, choices.kv_cache_bytes) == (32, 32 * 228 * SMOL_TOKEN_BYTES)
    three = f"{settings} rollout.kv_cache={3 * 228 * SMOL_TOKEN_BYTES}"
    assert plan_of(SMOL, three, 100).choices.max_sequences == 3


def test_transformers_engine_decodes_more_at_once_on_a_gpu_than_on_a_cpu(plan_of):
    settings = f"{STEP} rollout.engine=transformers rollout.prompts_per_step=256"
    assert plan_of(SMOL, settings, 100).choices.max_sequences == 128
    assert plan_of(SMOL, settings, 100, on=L4).choices.max_sequences == 1024


def test_vllm_takes_on_more_at_once_as_its_cache_grows_and_the_plan_counts_it(plan_of):
    def planned(settings):
        step = "rollout.prompts_per_step=1024 rollout.max_new_tokens=900"
        plan = plan_of("Qwen2.5-7B", f"{step} {settings}", 124, on=H100_NODE)
        (placement,), choices = plan.placements, plan.choices
        # The graphs, six copies of float32 logits, and a layer's activations in bfloat16.
        sequences, tokens = choices.max_sequences, choices.batched_tokens
        assert placement.reserves["CUDA graphs"] == GIB * max(512, sequences) // 512
        forward = 2 * (tokens or 2048) * (4 * 3584 + 3 * 18944)
        if "max_num_batched_tokens" not in settings:
            assert placement.phases["generate"].activations == 24 * 152064 * sequences + forward
        return sequences, tokens

    assert planned("") == (1024, 16384)
    assert planned("rollout.kv_cache=14GiB") == (511, 8192)  # 512 tokens take 28 MiB.
    assert planned("rollout.kv_cache=1GiB") == (256, None)
    own = 'rollout.vllm_args={"max_num_seqs":2000,"max_num_batched_tokens":3000}'
    assert planned(own) == (2000, None)


def test_head_is_chunked_unless_that_saving_is_off(plan_of):
    assert plan_of(SMOL, STEP, 100).choices.tokens_per_head_chunk == 64
    whole = plan_of(SMOL, f"{STEP} run.savings_off=chunk_head", 100).choices
    assert whole.tokens_per_head_chunk == whole.tokens_per_microbatch


def test_buckets_are_whole_pages_and_no_larger_than_the_model(plan_of):
    assert plan_of(SMOL, STEP).choices.bucket_bytes == 2**24
    assert plan_of(SMOL, f"{STEP} rollout.bucket_size=10000").choices.bucket_bytes == 8192
    model_bytes = 4 * 134_515_008
    huge = plan_of(SMOL, f"{STEP} rollout.bucket_size=8GiB").choices.bucket_bytes
    assert huge == model_bytes - model_bytes % 4096


@pytest.mark.parametrize(("on", "dtype"), [(LAPTOP, "float32"), (T4, "float16"), (L4, "bfloat16")])
def test_compute_type_follows_the_device(plan_of, on, dtype):
    assert plan_of(SMOL, STEP, on=on).choices.dtype == dtype


@pytest.mark.parametrize(
    ("name", "settings", "on", "keeps"),
    [
        (SMOL, "", LAPTOP, ("logits",)),
        (SMOL, "train.recomputed_layers=0", LAPTOP, ()),
        (SMOL, "train.updates_per_step=2", L4, ("gathered", "logits")),
        ("Qwen2.5-7B", "model.lora_rank=16", L4, ()),
        ("Qwen2.5-0.5B", f"{LARGE_CACHE} train.updates_per_step=2", L4, ALL),
        ("Qwen2.5-0.5B", LARGE_CACHE, L4, ALL[1:]),
    ],
)
def test_spare_memory_keeps_what_would_be_made_again(plan_of, name, settings, on, keeps):
    plan = plan_of(name, f"{STEP} {settings}", 100, on=on)
    assert plan.fits and plan.choices.keeps == keeps
