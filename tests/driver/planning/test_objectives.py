"""Plans for runs on a data set's own replies, and for distillation."""

import json
import re

import pytest

from hybridrl.core.errors import InputError
from hybridrl.driver.planning import generators
from hybridrl.driver.planning.choosing import with_less_memory
from tests.driver.planning.shapes import GIB, H100_NODE, L4, LAPTOP, PLAIN, T4

SMALL, SMALL_PARAMETERS = "Qwen2.5-0.5B", 494_032_768
LARGE, LARGE_PARAMETERS = "Qwen2.5-7B", 7_615_616_512
SFT, DPO = "algorithm.name=sft", "algorithm.name=dpo"
EVALUATED = "reward=math data.eval_fraction=0.1"
DISTILL = f"algorithm.name=distill teacher.path={LARGE}"


def backward(plan):
    return plan.placements[0].phases["policy backward"]


@pytest.mark.parametrize("name", ["sft", "dpo", "reward_model"])
def test_a_run_that_generates_nothing_has_no_engine(plan_of, monkeypatch, name):
    monkeypatch.delattr(generators, "engine_for")
    plan = plan_of(LARGE, f"algorithm.name={name} train.tensor_parallel=2", on=H100_NODE, row=4096)
    (placement,) = plan.placements
    assert (placement.roles, list(placement.phases)) == (
        ("policy",),
        ["policy backward", "policy step"],
    )
    assert (plan.fits, plan.choices.engine, plan.choices.offload) == (True, "none", "none")
    assert (plan.choices.max_tokens, placement.reserves["CUDA contexts"]) == (4096, GIB // 2)
    said = "\n".join([plan.render(), plan.summary(), json.dumps(plan.to_json())])
    assert not re.findall("(?i)engine|generat|rollout|cache|bucket|graph|decod|reshard", said)


@pytest.mark.parametrize("algorithm", [SFT, DPO])
def test_a_7b_model_trains_on_a_node_and_with_lora_on_24_gib(plan_of, algorithm):
    node = plan_of(LARGE, f"{algorithm} cluster.devices=8 cluster.device_memory=80GiB")
    # Float32 weights, gradients and two moments, and no second model.
    assert (node.fits, node.placements[0].phases["policy step"].total) == (
        True,
        16 * LARGE_PARAMETERS // 8,
    )
    assert plan_of(LARGE, f"{algorithm} model.lora_rank=16", on=L4, row=2048).fits
    assert "model.lora_rank=16" in plan_of(LARGE, algorithm, on=L4, row=2048).suggestions


def test_short_rows_are_packed_into_a_large_microbatch(plan_of):
    settings = f"{SFT} train.rows_per_step=512"
    assert plan_of(SMALL, settings, on=H100_NODE, row=300).choices.tokens_per_microbatch == 16384


def test_a_pair_fills_a_microbatch_whatever_the_limit(plan_of):
    def activations(algorithm, limit, **config):
        settings = f"{algorithm} train.tokens_per_microbatch={limit} train.recomputed_layers=0"
        return backward(plan_of(SMALL, settings, on=H100_NODE, row=1000, **config)).activations

    assert activations(DPO, 10) == activations(DPO, 2000) < activations(DPO, 2001)
    assert activations(SFT, 10) == activations(SFT, 1000) < activations(SFT, 1001)


def test_every_token_has_logits_unless_the_head_is_a_score(plan_of):
    def growth(name):
        settings = f"algorithm.name={name} run.savings_off=[chunk_head] train.rows_per_step=1"
        plans = (plan_of(SMALL, settings, row=500, vocab_size=n) for n in (150_000, 151_000))
        fewer, more = (backward(plan).activations for plan in plans)
        return more - fewer

    # For each of 1,000 more ids, a float32 logit and one temporary.
    assert (growth("sft"), growth("dpo")) == (500 * 1000 * 8, 2 * 500 * 1000 * 8)
    assert growth("reward_model") == 0


def test_without_data_the_rows_length_is_given_or_stated(plan_of):
    guessed, given = plan_of(SMALL, SFT), plan_of(SMALL, f"{SFT} data.max_row_tokens=300")
    assert (guessed.choices.max_tokens, given.choices.max_tokens, given.notes) == (2048, 300, ())
    assert re.search("rows of up to 2048 tokens.*data.max_row_tokens", guessed.render())
    assert plan_of(SMALL, SFT, max_position_embeddings=256).choices.max_tokens == 256
    with pytest.raises(InputError, match=r"=300 exceeds the model's context. Use 256"):
        plan_of(SMALL, f"{SFT} data.max_row_tokens=300", max_position_embeddings=256)


@pytest.mark.parametrize("settings", [DPO, f"{SFT} {EVALUATED}"])
def test_rows_that_are_too_long_are_mended_by_their_own_key(plan_of, settings):
    settings += " model.lora_rank=8 data.max_row_tokens=32000 cluster.device_memory=6GiB"
    plan = plan_of(SMALL, settings)
    assert "data.max_row_tokens=" in plan.shortfall() and "max_new" not in plan.shortfall()
    for suggestion in plan.suggestions:  # A recipe refuses the keys that mean nothing to it.
        assert plan_of(SMALL, f"{settings} {suggestion}").fits, suggestion


def test_running_out_of_memory_halves_a_microbatch_only_down_to_a_pair(plan_of):
    choices = plan_of(SMALL, DPO, row=400).choices
    once, said = with_less_memory(choices, "policy", layers=24)
    assert (choices.tokens_per_microbatch, once.tokens_per_microbatch) == (1280, 800)
    assert "rollout" not in said and with_less_memory(once, "policy", 24)[0].recomputed_layers == 24


def test_an_engine_that_only_evaluates_has_a_cache_for_that(plan_of):
    settings = f"{SFT} {EVALUATED} eval.max_new_tokens=28"
    plan = plan_of("SmolLM2-135M", f"{settings} rollout.engine=transformers", 100, row=50)
    assert (plan.choices.max_tokens, plan.choices.max_sequences) == (128, 32)
    assert plan.choices.kv_cache_bytes == 32 * 128 * 2 * 30 * 3 * 64 * 4
    assert plan.placements[0].roles == ("policy", "generator")
    assert plan_of(SMALL, settings, 100, on=T4, row=900).choices.max_tokens == 900


@pytest.mark.parametrize(
    ("algorithm", "roles"), [(SFT, ["policy"]), (DPO, ["reference", "policy"])]
)
def test_evaluating_dpo_takes_a_reference_model(plan_of, algorithm, roles):
    phases = plan_of(SMALL, algorithm, row=100, frozen=True).placements[0].phases
    assert list(phases) == [f"{role} scores" for role in roles]
    assert phases["policy scores"].weights == len(roles) * 4 * SMALL_PARAMETERS


def test_the_object_store_holds_a_steps_rows(plan_of):
    rows = plan_of(SMALL, f"{DPO} train.rows_per_step=5", row=1536).host["object store"]
    rollouts = plan_of(SMALL, "rollout.prompts_per_step=5 rollout.group_size=2")
    assert rows == rollouts.host["object store"]


def test_a_teacher_is_frozen_on_the_policys_devices_or_its_own(plan_of):
    (shared,) = plan_of(SMALL, f"{PLAIN} {DISTILL}", on=H100_NODE).placements
    assert shared.roles == ("policy", "teacher", "generator")
    weights = (4 * SMALL_PARAMETERS + 2 * LARGE_PARAMETERS) // 8
    assert shared.phases["teacher scores"].weights == weights
    student, own = plan_of(SMALL, f"{DISTILL} teacher.devices=2", on=H100_NODE).placements
    assert (student.roles, own.devices) == (("policy", "generator"), range(6, 8))
    assert [(name, x.weights, x.optimizer) for name, x in own.phases.items()] == [
        ("teacher scores", 2 * LARGE_PARAMETERS // 2, 0)
    ]


def test_a_teacher_that_does_not_fit_is_given_more_devices(plan_of):
    settings = "algorithm.name=distill teacher.path=Llama-3.1-70B teacher.devices=1"
    settings += " cluster.devices=2 cluster.device_memory=40GiB"
    plan = plan_of(SMALL, settings)
    assert "teacher.devices=" in plan.shortfall()
    for suggestion in plan.suggestions:
        assert plan_of(SMALL, f"{settings} {suggestion}").fits, suggestion


def test_a_teacher_must_suit_the_lengths_and_the_layout(plan_of, config_folder):
    short = config_folder(LARGE, max_position_embeddings=600)
    with pytest.raises(InputError, match=r"the teacher's context of 600 .*max_prompt_tokens=88"):
        plan_of(SMALL, DISTILL, 100, teacher=short)
    with pytest.raises(InputError, match=r"eval.max_new_tokens=550 exceed the teacher's"):
        plan_of(SMALL, f"{DISTILL} eval.max_new_tokens=550", 60, teacher=short)
    settings = f"{DISTILL} train.tensor_parallel=8 cluster.device_memory=80GiB"
    with pytest.raises(InputError, match="does not divide the teacher's 28 attention heads"):
        plan_of("Llama-3.1-8B", f"{settings} cluster.devices=8")
    assert plan_of("Llama-3.1-8B", f"{settings} cluster.devices=9 teacher.devices=1").fits


def test_the_teachers_likeliest_tokens_are_stored_and_in_each_microbatch(plan_of):
    settings = f"{DISTILL} teacher.path={SMALL} rollout.prompts_per_step=1"
    settings += " rollout.max_new_tokens=100 train.recomputed_layers=0"
    plain, top = (plan_of(SMALL, f"{settings} teacher.top_k={k}", 1, LAPTOP) for k in (0, 64))
    one_copy = 8 * 100 * 64 * (4 + 4)
    assert one_copy <= top.host["object store"] - plain.host["object store"] <= 4 * one_copy
    for phase in ("teacher scores", "policy backward"):
        without, with_top = (plan.placements[0].phases[phase].total for plan in (plain, top))
        assert one_copy <= with_top - without <= 8 * one_copy
