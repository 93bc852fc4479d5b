"""The model of time, and the bill that comes of it."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import hybridrl
from hybridrl.core.errors import InputError
from hybridrl.driver.doctor import speed
from hybridrl.driver.planning import local_hardware, speeds
from hybridrl.driver.planning.cards import card_of
from hybridrl.driver.planning.lengths import DataSizes, Lengths
from tests import runs, tiny
from tests.driver.planning.shapes import GIB, H100_NODE, LAPTOP, PLAIN

NODE = f"{PLAIN} rollout.devices=0 cluster.card=H100 cluster.devices=8 rollout.max_new_tokens=4096"


@pytest.fixture(autouse=True)
def calibration(tmp_path, monkeypatch):
    monkeypatch.setenv(speeds.CALIBRATION_VARIABLE, str(path := tmp_path / "rates.json"))
    return path


@pytest.fixture
def busy_s(plan_of):
    def seconds(phase, settings, name="Qwen2.5-7B", **options):
        return plan_of(name, f"{NODE} {settings}", **options).bill.phases[phase].busy_s

    return seconds


def test_an_updates_flops_are_those_that_pytorch_counts(plan_of, config_folder):
    data = {"data": DataSizes(1, prompt_tokens=1, row_tokens=512)}
    plan = plan_of(
        "SmolLM2-135M", "algorithm.name=sft train.rows_per_step=2", row=512, options=data
    )
    config = transformers.AutoConfig.from_pretrained(config_folder("SmolLM2-135M"))
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = transformers.AutoModelForCausalLM.from_config(config)
        mask = torch.zeros(2, 1, 512, 512)
        model(torch.zeros(2, 512, dtype=torch.long), mask).logits.sum().backward()
    counted, ours = counter.get_flop_counts()["Global"], plan.bill.phases["train"].work["flops"]
    assert ours["matrices"] + ours["head"] == pytest.approx(counted[torch.ops.aten.mm], rel=0.002)
    # It counts the masked half too, and does not compute the scores again on the way back.
    assert ours["attention"] == pytest.approx(counted[torch.ops.aten.bmm] / 2 * 3.5 / 3, rel=0.01)


@pytest.mark.parametrize(
    ("phase", "lighter", "heavier"),
    [
        ("train", "train.recomputed_layers=0", "train.recomputed_layers=all"),
        ("train", "train.offload=none", "train.offload=all"),
        (
            "train",
            "plan.response_tokens=99",
            "plan.response_tokens=99 run.savings_off=share_prompts",
        ),
        ("train", "", "train.passes_per_step=2"),
        ("train", "", "algorithm.name=ppo"),
        ("train", "model.lora_rank=8 train.recomputed_layers=all", "train.recomputed_layers=all"),
        ("train", "", "train.pipeline_parallel=4"),
        ("train", "", "cluster.card=A100"),
        ("generate", "", "rollout.kv_cache=512MiB"),
        ("generate", "rollout.max_staleness=2", ""),
        ("generate", "", "algorithm.name=dapo"),
        ("generate", "", "rollout.engine=transformers"),
        ("generate", "plan.response_tokens=500", "plan.response_tokens=2000"),
        ("annotate", "algorithm.kl_coef=0.1", "algorithm.kl_coef=0.1 algorithm.name=ppo"),
    ],
)
def test_each_cost_is_counted(busy_s, phase, lighter, heavier):
    assert 1.01 * busy_s(phase, lighter) < busy_s(phase, heavier)


def test_one_sequence_decodes_at_about_the_rate_at_which_weights_are_read(busy_s):
    alone = "cluster.devices=1 model.lora_rank=8 rollout.prompts_per_step=1 rollout.group_size=2"
    a_token_s = busy_s("generate", f"{alone} plan.response_tokens=4096") / 4096
    assert 1 < a_token_s / (2 * 7.07e9 / 3.35e12) < 2


def test_dedicated_generators_work_beside_the_trainers_only_under_staleness(plan_of):
    waiting, ahead = (
        plan_of("Qwen2.5-7B", f"{NODE} rollout.devices=4 rollout.max_staleness={n}").bill
        for n in (0, 1)
    )
    for bill, combined in ((waiting, sum), (ahead, max)):
        busy = {name: phase.busy_s for name, phase in bill.phases.items()}
        both = combined([busy["generate"], busy["train"]])
        assert bill.step_s.predicted == pytest.approx(both + busy["reshard"] + busy["driver"])


def test_lengths_with_runaways_are_those_of_a_simulation():
    lengths = Lengths(100, 1, 30000, runaway=0.002).with_mean(1000)
    random = np.random.default_rng(0)
    drawn = np.minimum(30000, lengths.median * random.lognormal(0, 0.6, (2000, 512)))
    drawn[random.random(drawn.shape) < 0.002] = 30000
    assert lengths.mean == pytest.approx(1000) == pytest.approx(drawn.mean(), rel=0.02)
    assert lengths.longest_of(512) == pytest.approx(drawn.max(1).mean(), rel=0.03)
    assert lengths.share_beyond(9000) == pytest.approx((drawn > 9000).mean(), rel=0.1)
    context = 100 + (drawn**2).mean() / 2 / drawn.mean()
    assert lengths.context == pytest.approx(context, rel=0.05)
    assert Lengths(100, 1, 30000, runaway=0.002).with_mean(5).mean == pytest.approx(5)


def test_a_step_waits_for_a_runaway_if_the_earlier_run_had_them(plan_of, tmp_path):
    def bill(cut_off, earlier_limit):
        (run := tmp_path / f"{cut_off}-{earlier_limit}").mkdir()
        row = {"response/length": 500, "response/truncated": cut_off}
        (run / "metrics.jsonl").write_text(json.dumps(row) + "\n")
        lengths = {"response_limit": earlier_limit}
        (run / "plan.json").write_text(json.dumps({"bill": {"lengths": lengths}}) + "\n")
        keys = f"rollout.max_new_tokens=31000 rollout.prompts_per_step=256 plan.lengths_from={run}"
        return plan_of("Qwen2.5-7B", f"{NODE} {keys}").bill

    none, some, unknown = bill(0, 31000), bill(0.005, 31000), bill(0.5, 600)
    assert some.lengths["response_limit"] == 31000
    assert some.lengths["response_tokens"] == pytest.approx(500)
    reading_weights_s = 2 * 7.1e9 / 3350e9  # For each token, at an H100's peak.
    assert none.phases["generate"].busy_s < 31000 * reading_weights_s / 3
    assert 1 < some.phases["generate"].busy_s / (31000 * reading_weights_s) < 2
    assert not any("runs on" in each for each in none.assumptions)
    assert "One response in 200 runs on to the limit." in some.assumptions
    assert "One response in 1,000 runs on to the limit." in unknown.assumptions


def test_the_bill_adds_up_and_says_what_it_rests_on(plan_of):
    settings = f"{NODE} cluster.devices=16 train.steps=300 plan.price=2.5"
    plan = plan_of("Qwen2.5-7B", settings, options={"compares": True})
    found, text = json.loads(json.dumps(plan.to_json())), plan.render()
    bill = found["bill"]
    assert bill["step_s"]["low"] < bill["step_s"]["predicted"] < bill["step_s"]["high"]
    for end, seconds in bill["step_s"].items():
        assert bill["cost"][end] == pytest.approx(seconds * 300 / 3600 * 16 * 2.5)
    half, twice = bill["other_devices"]
    assert half["step_s"] == plan_of("Qwen2.5-7B", NODE).bill.step_s.predicted
    assert (twice["devices"], twice["fits"]) == (32, True)
    assert not bill["held_to_a_gpu"] and "never been held to a run on a GPU" in text
    assert all(each in text for each in (*bill["assumptions"], bill["bound"], "cluster.devices=32"))
    assert found["host_bytes_by_node"] == pytest.approx([found["host_bytes"] / 2] * 2)
    a_sequence = (1024 + 4096) * 28 * 2 * 4 * 128 * 2
    held = found["choices"]["kv_cache_bytes"] / a_sequence
    assert found["full_sequences_in_cache"] == pytest.approx(held, abs=1)


def test_a_small_cache_is_named_as_the_bound(plan_of):
    assert (
        "room in the cache" in plan_of("Qwen2.5-7B", f"{NODE} rollout.kv_cache=512MiB").bill.bound
    )


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA H200", "H200"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA GeForce RTX 4090", "RTX-4090"),
        ("rtx4090", "RTX-4090"),
        ("NVIDIA L40", None),
    ],
)
def test_a_card_is_known_by_the_drivers_name(name, card):
    assert getattr(card_of(name), "name", None) == card


def test_a_card_stands_for_absent_gpus(plan_of):
    plan = plan_of("Qwen2.5-0.5B", "cluster.card=t4", on=replace(H100_NODE, name="NVIDIA H100"))
    assert (plan.hypothetical, plan.hardware.device_bytes) == (True, 14.5 * GIB)  # As CUDA has it.
    given = plan_of("Qwen2.5-0.5B", "cluster.card=t4 cluster.device_memory=16GiB")
    assert given.hardware.device_bytes == 16 * GIB
    assert plan.choices.dtype == "float16"
    with pytest.raises(InputError, match=r"cluster.card=H1000 is not in the table. Use one of T4"):
        plan_of("Qwen2.5-0.5B", "cluster.card=H1000")


def test_measured_rates_are_preferred_to_the_table(plan_of, calibration):
    published = plan_of("Qwen2.5-7B", NODE).bill
    speeds.keep_calibration("NVIDIA H100 80GB HBM3", {"half_flops": 1e14})
    measured = plan_of("Qwen2.5-7B", NODE).bill
    assert (published.basis, measured.basis) == ("card", "calibrated")
    assert measured.phases["train"].busy_s > 3 * published.phases["train"].busy_s
    assert plan_of("Qwen2.5-7B", f"{NODE} cluster.card=H200").bill.basis == "card"
    calibration.write_text('{"NVIDIA H100": {"half_flops": 0}')
    assert plan_of("Qwen2.5-7B", NODE).bill == published


def test_slow_memory_holds_up_a_cpus_weights_but_not_its_activations(plan_of):
    def train_s(memory, rows):
        speeds.keep_calibration(LAPTOP.name, {"float32_flops": 4e11, "memory": memory})
        data = {"data": DataSizes(1, prompt_tokens=1, row_tokens=128)}
        settings = f"algorithm.name=sft train.rows_per_step={rows}"
        bill = plan_of("SmolLM2-135M", settings, on=LAPTOP, row=128, options=data).bill
        return bill.phases["train"].busy_s

    few, many = (train_s(1e10, rows) - train_s(4e10, rows) for rows in (1, 4))
    assert few > 0 and many == pytest.approx(few)


def test_the_doctor_measures_this_machine_for_the_plan(plan_of, calibration):
    here = replace(local_hardware(), host_bytes=LAPTOP.host_bytes)
    assert plan_of("SmolLM2-135M", on=here).bill.basis != "calibrated"
    assert str(calibration) in speed.calibrate()
    assert plan_of("SmolLM2-135M", on=here).bill.basis == "calibrated"


def test_a_run_stores_its_predictions_and_gives_a_later_plan_its_lengths(tmp_path):
    model = tiny.save_model(tmp_path / "model")
    run = runs.train(model, tmp_path)
    stored, steps = json.loads((run / "plan.json").read_text()), runs.metrics(run)
    predictions = stored["predictions"]
    rows = [*predictions["seconds"], *predictions["bytes"], predictions["tokens"]]
    assert len(rows) == 6 and all(row["metric"] in steps[0] and row["predicted"] for row in rows)
    later = hybridrl.plan(runs.toy_recipe(model, tmp_path, {"plan.lengths_from": str(run)})).bill
    mean = sum(each["response/length"] for each in steps) / len(steps)
    assert later.lengths["response_tokens"] == pytest.approx(mean, rel=1e-3)
    assert later.lengths["prompt_tokens"] == stored["bill"]["lengths"]["prompt_tokens"] == 7
    with pytest.raises(InputError, match=r"plan.lengths_from: .* has no metrics.jsonl"):
        hybridrl.plan(runs.toy_recipe(model, tmp_path, {"plan.lengths_from": model}))
