"""Whole runs of SFT, DPO and reward models, against plain transformers in float64."""

import json
import math
import random
import signal
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.functional import logsigmoid

import hybridrl
from hybridrl.cli import main
from hybridrl.core import run_files
from tests import reference, tiny
from tests.runs import IN_PROCESS, REWARDS, Command, assert_identical, lines, metrics, weights

NAMES = ["sft", "dpo", "reward_model"]
ROWS_PER_STEP, BETA = 5, 0.5
LR = 0.2  # Under a head of zeros, less would move the norms by little more than their rounding.
SGD = {"train": {"optimizer": "sgd", "lr": LR, "max_grad_norm": 0}}
each_objective = pytest.mark.parametrize("name", NAMES)


def rows_of(name, count=2 * ROWS_PER_STEP, seed=0):
    """Chats of one and two exchanges. Some pairs' replies start alike."""
    draw = random.Random(seed)

    def said(role, most=9):
        words = draw.choices(tiny.WORDS[6:], k=draw.randint(2, most))
        return {"role": role, "content": " ".join(words)}

    rows = []
    for number in range(count):
        prompt = [said("user"), said("assistant")] * (number % 2) + [said("user", 40)]
        chosen, rejected = said("assistant"), said("assistant", 20)
        if number % 3 == 0:
            rejected["content"] = f"{chosen['content']} {rejected['content']}"
        pair = {"prompt": prompt, "chosen": [chosen], "rejected": [rejected]}
        rows.append({"messages": [*prompt, chosen]} if name == "sft" else pair)
    return rows


def written(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def recipe_of(name, model, folder, *layers):
    settings = {
        "model.path": model,
        "algorithm": {"name": name, **({"beta": BETA} if name == "dpo" else {})},
        "data": {"train": written(folder / "rows.jsonl", rows_of(name)), "shuffle": False},
        "train": {"steps": 2, "rows_per_step": ROWS_PER_STEP, "lr": 1e-3},
        "run.dir": str(folder / "run"),
    }
    on_ray = any("cluster.devices" in layer for layer in layers)
    return hybridrl.Recipe.load(settings, {} if on_ray else IN_PROCESS, *layers)


def train(*arguments):
    return hybridrl.train(recipe_of(*arguments))


def encoded(messages, first_trained):
    """Spell the tiny template out."""
    words, mask = ["<s>"], [0]
    for number, message in enumerate(messages):
        turn = [*message["content"].split(), "</s>"]
        words += [message["role"], *turn]
        mask += [0] + [message["role"] == "assistant" and number >= first_trained] * len(turn)
    return [tiny.WORDS.index(word) for word in words], mask


def initial(name, model):
    if name != "reward_model":
        return reference.load(model)
    kind = transformers.AutoModelForSequenceClassification
    scorer = kind.from_pretrained(model, num_labels=1, dtype=torch.float64).eval()
    torch.nn.init.zeros_(scorer.score.weight)
    return scorer


def loss_and_margins(name, model, start, rows):
    def value(source, row, side):
        tokens, mask = encoded(row["prompt"] + row[side], len(row["prompt"]))
        if name == "dpo":
            return BETA * reference.logprobs(source, tokens, mask).sum()
        return source.score(source.model(torch.tensor([tokens]))[0][0, -1])[0]

    if name == "sft":
        found = [reference.logprobs(model, *encoded(row["messages"], 0)) for row in rows]
        return -torch.cat(found).mean(), None
    ours, theirs = (
        torch.stack([value(x, row, "chosen") - value(x, row, "rejected") for row in rows])
        for x in (model, start)
    )
    return -logsigmoid(ours - theirs.detach()).mean(), ours - theirs


def check_two_steps(name, model, run):
    policy, start, rows = initial(name, model), initial(name, model), rows_of(name)
    for line, first in zip(metrics(run), (0, ROWS_PER_STEP), strict=True):
        loss, margins = loss_and_margins(name, policy, start, rows[first:][:ROWS_PER_STEP])
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
        if margins is not None and first:
            assert line["margin"] == pytest.approx(margins.mean().item(), abs=1e-4)
            assert line["pair_accuracy"] == pytest.approx((margins > 0).double().mean().item())
        reference.sgd(policy, loss, LR)
    exported = reference.load(run / "model", type(policy)).state_dict()
    reference.assert_same_change(start.state_dict(), policy.state_dict(), exported)
    return policy, start


@each_objective
@pytest.mark.parametrize("microbatch", [1, 70, "auto"])
def test_two_steps_at_any_microbatch_size(name, microbatch, tiny_model, tmp_path):
    model = tiny_model("qwen3")
    run = train(name, model, tmp_path, SGD, {"train.tokens_per_microbatch": microbatch})
    check_two_steps(name, model, run)
    assert not (run / "logs/generator-0.log").exists()
    if name != "sft":  # A pair's prompt goes through the layers once.
        rows = rows_of(name)[:ROWS_PER_STEP]
        prompts = sum(len(encoded(row["prompt"], 0)[0]) for row in rows)
        assert metrics(run)[0]["tokens/computed"] <= metrics(run)[0]["tokens/total"] - prompts


def test_pairs_stay_together_in_a_model_that_is_not_packed(tiny_model, tmp_path):
    model = tiny_model("llama4")
    check_two_steps("dpo", model, train("dpo", model, tmp_path, SGD))


@pytest.mark.slow
@each_objective
@pytest.mark.parametrize(
    "layout",
    [
        {"cluster.devices": 3, "train.tokens_per_microbatch": 40},
        {"cluster.devices": 2, "train.tensor_parallel": 2},
        {"cluster.devices": 2, "train.pipeline_parallel": 2},
        {"cluster.devices": 2, "train.sequence_parallel": 2},
    ],
    ids=str,
)
def test_two_steps_in_any_layout(name, layout, tiny_model, tmp_path):
    model = tiny_model("qwen3")
    check_two_steps(name, model, train(name, model, tmp_path, SGD, layout))


@each_objective
def test_the_held_out_loss_in_the_run_and_afterwards(name, tiny_model, tmp_path, capsys):
    model, exam = tiny_model("qwen3"), rows_of(name, 7, seed=1)
    run = train(name, model, tmp_path, SGD, {"data.eval": written(tmp_path / "exam.jsonl", exam)})
    policy, start = check_two_steps(name, model, run)
    before, after = (loss_and_margins(name, x, start, exam)[0].item() for x in (start, policy))
    (first,) = lines(run / "evals/000000/summary.json")
    assert first["eval/exam/loss"] == pytest.approx(before, rel=1e-5)
    assert metrics(run)[-1]["eval/exam/loss"] == pytest.approx(after, rel=1e-4)
    assert abs(after - before) > 1e-3 * before
    capsys.readouterr()
    assert main(["eval", str(run)]) == 0
    assert json.loads(capsys.readouterr().out)["eval/exam/loss"] == pytest.approx(after, rel=1e-4)


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_a_reward_adds_accuracy_and_changes_nothing_else(name, tiny_model, tmp_path):
    model, exam = tiny_model("qwen3"), [x | {"answer": "a"} for x in rows_of(name, 3, seed=1)]
    settings = {
        "data.eval": written(tmp_path / "exam.jsonl", exam),
        "reward": f"{REWARDS}:varied",
        "rollout": {"engine": "transformers", "max_new_tokens": 4, "temperature": 0.5},
        "eval": {"every": 1, "samples": 2},
    }
    run = train(name, model, tmp_path, SGD, settings)
    policy, start = check_two_steps(name, model, run)
    last, loss = metrics(run)[-1], loss_and_margins(name, policy, start, exam)[0]
    assert last["eval/exam/loss"] == pytest.approx(loss.item(), rel=1e-4)
    responses = lines(run / "evals/000002/exam.jsonl")
    assert last["eval/exam/reward"] == pytest.approx(sum(x["reward"] for x in responses) / 6)
    for each in responses:
        expected = reference.logprobs(policy, each["tokens"], each["loss_mask"], 0.5)
        assert reference.sampled(each, "logprobs").tolist() == pytest.approx(
            expected.tolist(), abs=1e-3
        )


def test_a_loss_of_ones_own(tiny_model, tmp_path):
    def ipo(pairs):
        return (pairs.margin / pairs.beta - 1 / (2 * pairs.beta)) ** 2 / pairs.chosen_tokens

    run = train("dpo", tiny_model(), tmp_path, {"algorithm.loss": ipo, "train.steps": 1})
    counts = [len(x["chosen"][0]["content"].split()) + 1 for x in rows_of("dpo")[:ROWS_PER_STEP]]
    assert metrics(run)[0]["loss"] == pytest.approx(sum(1 / n for n in counts) / 5, rel=1e-4)
    with pytest.raises(hybridrl.RunError, match="one value for each of the"):
        train("dpo", tiny_model(), tmp_path / "mean", {"algorithm.loss": lambda x: ipo(x).mean()})
    with pytest.raises(hybridrl.RunError, match=r"algorithm\.loss has no gradient"):
        train("dpo", tiny_model(), tmp_path / "flat", {"algorithm.loss": lambda x: ipo(x).detach()})
    undefined = {"algorithm.loss": lambda x: (x.margin - 1).log()}  # Its gradient is finite.
    lines = metrics(train("dpo", tiny_model(), tmp_path / "nan", undefined))
    assert [x["updates_skipped"] for x in lines] == [1, 1]


def test_a_step_has_at_most_an_epoch(tiny_model, tmp_path):
    settings = {"algorithm.name": "sft", "data.train": rows_of("sft", 3), "run.dir": tmp_path}
    run = hybridrl.train(hybridrl.Recipe.load(settings, {"model.path": tiny_model()}, IN_PROCESS))
    assert [(x["rows"], x["epoch"]) for x in metrics(run)] == [(3, 1), (3, 2)]


def test_a_model_is_not_evaluated_as_its_own_reference(tiny_model, tmp_path, capsys):
    exam = written(tmp_path / "exam.jsonl", rows_of("dpo"))
    assert main(["eval", str(tiny_model()), "algorithm.name=dpo", f"data.eval={exam}"]) == 2
    assert "Name the run's folder" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "lora_rank"), [*((x, 0) for x in NAMES), ("dpo", 4)])
def test_a_resumed_run_is_the_unbroken_one(name, lora_rank, tiny_model, tmp_path):
    settings = {"model.lora_rank": lora_rank, "data.shuffle": True, "train.rows_per_step": 4}
    whole = train(name, tiny_model(), tmp_path / "whole", settings, {"train.steps": 6})
    run = train(name, tiny_model(), tmp_path, settings, {"train.steps": 2})
    (run / run_files.REFERENCE_SUMS).unlink(missing_ok=name != "dpo")
    train(name, tiny_model(), tmp_path, settings, {"train.steps": 5})
    assert_identical(train(name, tiny_model(), tmp_path, settings, {"train.steps": 6}), whole)
    if name == "dpo":  # The third start finds in the folder all that it needs.
        assert [x["step"] for x in metrics(run) if "time/reference" in x] == [1, 3]
        assert metrics(run)[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.slow
@each_objective
def test_a_killed_run_resumes_to_identical_weights(name, tiny_model, tmp_path):
    settings = {"cluster.devices": 2, "train.steps": 30, "checkpoint.every": 2}
    whole = train(name, tiny_model(), tmp_path / "whole", settings)
    recipe = recipe_of(name, tiny_model(), tmp_path, settings)
    with Command(recipe) as command:
        command.wait_for_step(5)
        command.send(signal.SIGKILL, "the driver")
        command.finish(-signal.SIGKILL)
        assert command.steps_logged() < 30
    assert_identical(hybridrl.train(recipe), whole)


@pytest.mark.parametrize(
    ("name", "lora_rank", "lr", "steps"), [("sft", 0, 2e-5, 7), ("reward_model", 2, 1e-4, 4)]
)
def test_the_default_rate_and_length(name, lora_rank, lr, steps, tiny_model, tmp_path):
    settings = {
        "model": {"path": tiny_model(), "lora_rank": lora_rank},
        "algorithm.name": name,
        "data.train": rows_of(name),
        "train.rows_per_step": 3,
        "run.dir": tmp_path,
    }
    run = hybridrl.train(hybridrl.Recipe.load(settings, IN_PROCESS))
    assert [x["lr"] for x in metrics(run)] == [lr] * steps
    assert hybridrl.train(hybridrl.Recipe.load(run / "recipe.yaml")) == run
    assert len(metrics(run)) == steps


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_the_losses_are_trls(name, trl, tiny_model, tmp_path):
    import datasets

    rows = rows_of("dpo")
    if name == "sft":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    model, data = tiny_model("qwen3"), {"data.train": written(tmp_path / "same.jsonl", rows)}
    run = train(name, model, tmp_path, SGD, data)
    settings = {
        "output_dir": str(tmp_path / "trl"),
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "optim": "sgd",
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "per_device_train_batch_size": ROWS_PER_STEP,
        "train_sampling_strategy": "sequential",
        "max_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
    }
    if name == "sft":
        kind, config = trl.SFTTrainer, trl.SFTConfig(**settings)
    else:
        kind, config = trl.DPOTrainer, trl.DPOConfig(beta=BETA, **settings)
    trainer = kind(model, args=config, train_dataset=datasets.Dataset.from_list(rows))
    trainer.train()
    theirs = [x["loss"] for x in trainer.state.log_history if "loss" in x]
    assert [x["loss"] for x in metrics(run)] == pytest.approx(theirs, rel=1e-4)
    reference.assert_same_change(weights(model), trainer.model.state_dict(), weights(run / "model"))


def test_a_loop_that_samples_or_parts_a_pair_is_told_so(tiny_model, tmp_path):
    def parting(run):
        for step in run.remaining_steps():
            with pytest.raises(hybridrl.InputError, match=r"next_batch\(\)"):
                run.rollouts.next_prompts()
            run.update(run.rollouts.next_batch().select([1, 2]), step)

    with pytest.raises(hybridrl.RunError, match="parted a pair"):
        hybridrl.train(recipe_of("dpo", tiny_model(), tmp_path), parting)
    assert not Path(tmp_path, "run/model").exists()
