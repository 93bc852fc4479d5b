"""Whole runs of distillation, against plain transformers in float64."""

import shutil
import signal

import pytest
import torch

import hybridrl
from hybridrl import InputError
from hybridrl.cluster import object_store
from hybridrl.driver.manual_evaluation import evaluate_stored
from tests import reference, tiny
from tests.gradients import LR, SGD, lags_of
from tests.runs import (
    EXAM,
    REWARDS,
    Command,
    assert_identical,
    lines,
    metrics,
    rollouts,
    toy_recipe,
    train,
    weights,
)
from tests.tasks.agents.test_runs import FORKS

SLOW = pytest.mark.slow
MIXED = {"reward": f"{REWARDS}:varied_unless_a", "teacher.weight": 0.5}
TOP_K = {"teacher.top_k": 5}
WORDS = len(tiny.WORDS)


@pytest.fixture
def teacher(tiny_model):
    """Of another family and depth than the student, and with a soft cap."""
    return tiny_model("gemma2", seed=1, num_hidden_layers=3)


def taught_by(teacher):
    return {"algorithm.name": "distill", "teacher.path": teacher, "reward": "auto"}


def teachers_view(teacher, row, temperature):
    """[sampled tokens, its ids]. It reads each context without the ids that it has no row for."""
    found = []
    for place in torch.tensor(row["loss_mask"]).nonzero()[:, 0].tolist():
        context = [token for token in row["tokens"][:place] if token < teacher.config.vocab_size]
        found.append(teacher(input_ids=torch.tensor([context])).logits[0, -1] / temperature)
    return torch.stack(found).log_softmax(-1)


def divergence(student, teacher, top_k):
    """Over the teacher's likeliest ids that the student has too, and all the rest as one."""
    q, p = teacher.exp(), student.exp()
    kept = [each for each in q.topk(min(top_k, len(q))).indices.tolist() if each < len(p)]
    outcomes = [(q[each], p[each]) for each in kept]
    if len(kept) < len(q):
        outcomes.append((1 - q[kept].sum(), 1 - p[kept].sum()))
    return sum(a * (a / b).log() for a, b in outcomes)


def check_steps(model, teacher, run):
    """Repeat the run's SGD steps on its own rollouts, and compare the weights and the metrics."""
    recipe = hybridrl.Recipe.load(run / "recipe.yaml")
    student, initial, teacher = map(reference.load, (model, model, teacher))
    weight, top_k = recipe.teacher.weight, recipe.teacher.top_k
    temperature, kept_ids = recipe.rollout.temperature, recipe.rollout.top_k
    for line in metrics(run):
        rows = rollouts(run, line["step"])
        is_rewarded = any(row["reward"] for row in rows)
        rewarded = reference.grpo_advantages(rows) if is_rewarded else [0] * len(rows)
        tokens = []
        for row, advantage in zip(rows, rewarded, strict=True):
            if any(row["loss_mask"]):
                given = row["tokens"], row["loss_mask"], temperature
                with torch.no_grad():
                    frozen = teachers_view(teacher, row, temperature)
                    first = reference.logprobs(initial, *given)
                ids = reference.sampled(row, "tokens").long().tolist()
                sampler = reference.sampled(row, "logprobs")
                columns = reference.distributions(student, *given), frozen, ids, sampler, first
                tokens += [(*x, advantage, row["episode"]) for x in zip(*columns, strict=True)]
        terms = {"teacher_kl": [], "teacher_divergence": []}
        total, advantages = 0, {}
        for ours, theirs, token, sampler, first, advantage, episode in tokens:
            old, taught = ours[token].item(), theirs[token].item() if token < len(theirs) else -20
            terms["teacher_kl"].append(old - taught)
            logged = advantage + (0 if top_k else weight * (taught - sampler.item()))
            advantages.setdefault(episode, []).append(logged)
            if top_k:
                total += weight * (term := divergence(ours, theirs, top_k))
                terms["teacher_divergence"].append(term.item())
            else:
                advantage += weight * (taught - old)
            kept = ours.detach().topk(kept_ids or len(ours)).values.logsumexp(0)
            total -= advantage * ours[token] * (old - kept - sampler).exp().clamp(max=2)
            moved = first - ours[token]
            total += recipe.algorithm.kl_coef * (moved.exp() - moved - 1)
        reference.sgd(student, total / len(tokens), LR)
        for name, values in terms.items():
            expected = pytest.approx(sum(values) / len(values), abs=1e-4) if values else None
            assert line.get(name) == expected
        for row in rows:
            own = advantages[row["episode"]]
            assert row["advantage"] == pytest.approx(sum(own) / len(own), abs=1e-4)
        assert line["tokens/trained"] == len(tokens)
    exported = reference.load(run / "model").state_dict()
    reference.assert_same_change(initial.state_dict(), student.state_dict(), exported)


@pytest.mark.parametrize(
    "settings",
    [
        {"rollout": {"group_size": 1, "temperature": 0.7, "top_k": 8}},
        MIXED | {"algorithm.kl_coef": 0.5, "run.savings_off": "reuse_logprobs"},
        MIXED | TOP_K | {"rollout.temperature": 1.3, "train.tokens_per_microbatch": 20},
        pytest.param({"teacher.top_k": 99}, marks=SLOW),
    ],
    ids=["sampled token", "with a reward", "top-k", "whole vocabulary"],
)
def test_two_steps_match_float64(settings, tiny_model, teacher, tmp_path):
    run = train(tiny_model(), tmp_path, SGD, taught_by(teacher), settings)
    check_steps(tiny_model(), teacher, run)


@SLOW
@pytest.mark.parametrize("settings", [MIXED, MIXED | TOP_K], ids=["sampled token", "top-k"])
@pytest.mark.parametrize(
    "layout",
    [
        {"cluster.devices": 3, "train.tokens_per_microbatch": 1, "rollout.prompts_per_step": 1}
        | {"rollout.group_size": 2},
        *(
            {"cluster.devices": 2, f"train.{kind}_parallel": 2}
            for kind in ("tensor", "sequence", "pipeline")
        ),
    ],
    ids=["a rank without rows", "tensor", "sequence", "pipeline"],
)
def test_in_any_layout(layout, settings, tiny_model, teacher, tmp_path):
    run = train(tiny_model(), tmp_path, SGD, taught_by(teacher), settings, layout)
    check_steps(tiny_model(), teacher, run)


@SLOW
@pytest.mark.parametrize("settings", [{}, TOP_K], ids=str)
def test_a_teacher_on_its_own_device_sends_the_driver_no_token(
    settings, tiny_model, teacher, tmp_path, monkeypatch
):
    fetched, fetch = [], object_store.Handle.fetch
    monkeypatch.setattr(object_store.Handle, "fetch", lambda *x: fetched.append(1) or fetch(*x))

    def loop(run):
        for step in run.remaining_steps():
            before = len(fetched)
            batch = run.algorithm.with_advantages(run.annotate(run.rollouts.next_batch()))
            run.record(step, batch, run.update(batch, step))
            assert len(fetched) - before == (step == 1)  # The terminal shows one response.

    layout = {"cluster.devices": 2, "teacher.devices": 1, "data.eval": [EXAM]}
    recipe = toy_recipe(tiny_model(), tmp_path, SGD, taught_by(teacher), settings, layout)
    check_steps(tiny_model(), teacher, hybridrl.train(recipe, loop))


@SLOW
@pytest.mark.parametrize(
    "settings",
    [{}, TOP_K | {"algorithm.loss": "gspo", "train.tokens_per_microbatch": 24}],
    ids=["sampled token", "top-k, on trees larger than a micro-batch"],
)
def test_an_agents_trees(settings, tiny_model, teacher, tmp_path):
    run = train(tiny_model(), tmp_path, SGD, FORKS, taught_by(teacher), settings)
    check_steps(tiny_model(), teacher, run)


@SLOW
def test_stale_tokens_and_their_replay(tiny_model, teacher, tmp_path, token_by_token):
    stale = {"rollout.max_staleness": 1, "train.steps": 3}
    run = train(tiny_model(), tmp_path, SGD, taught_by(teacher), stale)
    assert lags_of(run) == {0, 1}
    check_steps(tiny_model(), teacher, run)
    replay = {"rollout.replay": str(run / "rollouts"), "train.steps": 3}
    again = train(tiny_model(), tmp_path / "again", SGD, taught_by(teacher), replay)
    reference.assert_same_change(*map(weights, (tiny_model(), run / "model", again / "model")))


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        ((WORDS + 16, WORDS), {}),
        ((WORDS, WORDS + 16), TOP_K),
        pytest.param((WORDS + 16, WORDS), TOP_K, marks=SLOW),
    ],
    ids=str,
)
def test_either_model_may_have_rows_that_the_other_lacks(rows, settings, tiny_model, tmp_path):
    model, teacher = tiny_model(vocab_size=rows[0]), tiny_model(seed=1, vocab_size=rows[1])
    run = train(model, tmp_path, SGD, taught_by(teacher), settings, {"rollout.group_size": 1})
    assert (max(max(row["tokens"][:-1]) for row in rollouts(run, 1)) >= WORDS) == (rows[0] > WORDS)
    check_steps(model, teacher, run)


@pytest.mark.parametrize("settings", [{}, pytest.param(TOP_K, marks=SLOW)], ids=str)
def test_a_student_learns_nothing_from_itself(settings, tiny_model, tmp_path):
    sampling = {"rollout": {"temperature": 0.6, "top_p": 0.8}, "train.steps": 1}
    lora = {"model.lora_rank": 2, "algorithm.kl_coef": 0.1}
    run = train(tiny_model(), tmp_path, taught_by(tiny_model()), settings, sampling, lora)
    (line,) = metrics(run)
    assert line["tokens/trained"] > 0 and line["grad_norm"] < 1e-5 > abs(line["teacher_kl"])


def test_evaluation_gives_the_kl_and_changes_no_step(tiny_model, teacher, tmp_path):
    settings = taught_by(teacher) | {"rollout": {"temperature": 0.7, "top_k": 3}}
    run = train(tiny_model(), tmp_path, settings, {"data.eval": [EXAM], "eval.every": 1})
    assert_identical(run, train(tiny_model(), tmp_path / "without", settings))
    models = reference.load(run / "model"), reference.load(teacher)
    differences = []
    for row in lines(run / "evals/000002/toy.jsonl"):
        ours, theirs = (reference.logprobs(x, row["tokens"], row["loss_mask"], 0.7) for x in models)
        differences += (ours - theirs).tolist()
    found = {k.removeprefix("eval/toy/"): v for k, v in metrics(run)[-1].items() if "eval/" in k}
    assert found["loss"] == pytest.approx(sum(differences) / len(differences), abs=1e-4)
    assert found["loss_low"] < found["loss"] < found["loss_high"]
    assert not {"accuracy", "score", "reward"} & found.keys()

    judged = evaluate_stored(str(run), None, [f"reward={REWARDS}:copies"], None)
    assert judged["eval/toy/loss"] == pytest.approx(found["loss"], abs=1e-4)
    assert "eval/toy/accuracy" in judged


@SLOW
def test_killed_and_resumed_to_identical_weights(tiny_model, teacher, tmp_path):
    settings = taught_by(teacher) | {"data.eval": [EXAM], "eval.every": 2, "cluster.devices": 1}
    settings |= {"train.steps": 20, "checkpoint.every": 1}
    recipe = toy_recipe(tiny_model(), tmp_path, settings)
    with Command(recipe) as command:
        command.wait_for_step(5)
        command.process.kill()
        command.finish(-signal.SIGKILL)
    assert command.steps_logged() < 20
    run, whole = hybridrl.train(recipe), train(tiny_model(), tmp_path / "whole", settings)
    assert_identical(run, whole)
    assert metrics(run)[-1]["eval/toy/loss"] == metrics(whole)[-1]["eval/toy/loss"]
    assert metrics(run)[-1]["teacher_kl"] < metrics(run)[0]["teacher_kl"]


def with_added(model, folder, *tokens):
    shutil.copytree(model, folder)
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": list(tokens)})
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "words", [(*tiny.WORDS[:6], *tiny.WORDS[:5:-1]), (*tiny.WORDS, "x"), tuple(tiny.WORDS[:-1])]
)
def test_another_vocabulary_is_refused_before_its_weights_are_read(words, tiny_model, tmp_path):
    teacher = tiny.save_model(tmp_path / "teacher", words=words)
    (tmp_path / "teacher/model.safetensors").unlink()
    with pytest.raises(InputError, match=r"teacher\.path: the teacher has another vocabulary"):
        train(tiny_model(), tmp_path, taught_by(teacher))


def test_added_tokens_may_differ_unless_the_chats_use_them(tiny_model, tmp_path, caplog):
    padded = tiny_model(vocab_size=WORDS + 4)
    model = with_added(padded, tmp_path / "student", "<a>")
    teacher = with_added(padded, tmp_path / "teacher", "<b>", "<c>")
    template = {"data.chat_template": f"<a> {tiny.TEMPLATE}"}
    with pytest.raises(InputError, match="chats use the token '<a>'"):
        train(model, tmp_path / "refused", taught_by(teacher), template)
    run = train(model, tmp_path, taught_by(teacher), {"train.steps": 1})
    assert "it lacks 1 of the student's added tokens, such as '<a>'" in caplog.text
    # The weights are the same, so only the id that has two spellings sets the two apart.
    rows = rollouts(run, 1)
    assert [x["advantage"] < -0.1 for x in rows] == [WORDS in x["tokens"] for x in rows]
    assert any(WORDS in x["tokens"] for x in rows) and any(WORDS + 1 in x["tokens"] for x in rows)
