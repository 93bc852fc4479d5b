"""What is given up after running out of memory."""

from dataclasses import replace

import pytest

from hybridrl.driver.planning.choosing import with_less_memory


def backed_off(choices, role, count):
    for _ in range(count):
        choices, _said = with_less_memory(choices, role, layers=30)
    return choices


def test_a_generator_gives_up_cache_down_to_one_sequence(plan_of):
    planned = plan_of("SmolLM2-135M", "rollout.max_new_tokens=128", 100).choices
    once, often = backed_off(planned, "generator", 1), backed_off(planned, "generator", 20)
    assert (once.kv_cache_bytes, once.offload) == (planned.kv_cache_bytes // 2, "all")
    assert once.tokens_per_microbatch == planned.tokens_per_microbatch
    one_sequence = 228 * 2 * 30 * 3 * 64 * 4
    assert one_sequence <= often.kv_cache_bytes < 2 * one_sequence
    assert often.max_sequences == 1


def test_a_smaller_cache_takes_the_least_batch_which_its_least_size_is_counted_for(plan_of):
    planned = replace(plan_of("SmolLM2-135M", "", 100).choices, batched_tokens=8192)
    assert backed_off(planned, "generator", 1).batched_tokens is None


def test_a_trainer_gives_up_its_microbatch_and_then_recomputes(plan_of):
    planned = plan_of("SmolLM2-135M", "rollout.max_new_tokens=128", 100).choices
    once, often = backed_off(planned, "policy", 1), backed_off(planned, "policy", 20)
    assert (once.tokens_per_microbatch, once.offload) == (640, "none")
    assert planned.keeps and not once.keeps
    assert (often.tokens_per_microbatch, often.recomputed_layers, often.offload) == (228, 30, "all")
    assert often.kv_cache_bytes == planned.kv_cache_bytes


@pytest.mark.parametrize(
    ("role", "dedicated", "offload", "cache_share"),
    [
        ("policy", 0, "all", 1),
        ("generator", 0, "all", 1),
        ("policy", 1, "all", 1),
        ("generator", 1, "none", 0.5),
        ("relay", 1, "none", 0.5),
    ],
)
def test_a_weight_update_gives_up_buckets_and_what_else_is_on_that_device(
    plan_of, role, dedicated, offload, cache_share
):
    planned = plan_of("SmolLM2-135M", "rollout.max_new_tokens=128", 100).choices
    planned = replace(planned, generator_devices=dedicated)
    after, said = with_less_memory(planned, role, layers=30, resharding=True)
    assert (after.bucket_bytes, after.offload) == (planned.bucket_bytes // 4, offload)
    assert after.kv_cache_bytes == planned.kv_cache_bytes * cache_share
    assert after.tokens_per_microbatch == planned.tokens_per_microbatch
    assert said.startswith("rollout.bucket_size=4096KiB, ")
