"""Every preset's advantage and gradient, through real worker groups on one and two devices."""

import random

import pytest
import torch
import transformers

from hybridrl import Batch, Episode, ResourcePool
from hybridrl.algorithms.algorithm import Algorithm
from hybridrl.algorithms.objectives import ValueObjective
from hybridrl.algorithms.schedule import Schedule
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.trainer import OptimizerConfig
from hybridrl.core.config.algorithm import PRESETS, AlgorithmSettings
from hybridrl.core.resolved import ResolvedConfig
from hybridrl.core.sampling import SamplingParams
from hybridrl.workers.context import Context
from hybridrl.workers.model import Training
from hybridrl.workers.policy import PolicyGroup, PolicyWorker
from hybridrl.workers.role import annotated
from hybridrl.workers.scoring_models import (
    CriticGroup,
    CriticWorker,
    ReferenceGroup,
    ReferenceWorker,
    RewardModelGroup,
    RewardModelWorker,
)
from tests import reference, tiny
from tests.algorithms import papers
from tests.runs import weights

LR = 0.03
SGD = OptimizerConfig("sgd", max_grad_norm=0)
CLASSIFIER = {
    "head": "SequenceClassification",
    "num_labels": 1,
    "seed": 3,
    "pad_token_id": tiny.EOS,
}
layouts = pytest.mark.parametrize(("devices", "tokens"), [(1, 4096), (1, 1), (2, 30)])


@pytest.fixture(scope="module")
def pools():
    with ResourcePool(3) as pool:
        yield dict(zip((1, 2), pool.split(1, 2), strict=True))


def context(tokens):
    choices = ResolvedConfig(
        "cpu", 1, 1, "float32", "transformers", 64, tokens, 8, 0, "none", 1, 1, 4096
    )
    return Context(choices, SamplingParams(), 0, True, False, False, 60)


def training_of(algorithm, objective=None):
    return Training(
        SGD, algorithm, objective or algorithm.objective, Schedule(LR, "constant", 0, 1)
    )


def rollouts_of(folder):
    draw, model, found = random.Random(0), reference.load(folder), []
    for group, lengths in enumerate([(2, 12, 7), (11, 1, 4, 10), (5, 6)]):
        prompt = [draw.randrange(32) for _ in range(3 + 4 * group)]
        for length in lengths:
            tokens = prompt + [draw.randrange(32) for _ in range(length)]
            mask = [0] * len(prompt) + [1] * length
            logprobs = [0] * len(prompt) + reference.logprobs(model, tokens, mask).tolist()
            reward = 0.35 if group == 2 else draw.random()
            arrays = {"tokens": tokens, "loss_mask": mask, "logprobs": logprobs}
            found.append({"group": group, "reward": reward, "finish_reason": "stop"} | arrays)
    return Batch.of([Episode.of(**each) for each in found]), found


def whole_weights(worker):
    return {name: t.clone() for name, t in worker.trainer.weights(torch.float32)}


def sampled(batch, name):
    return batch[name][batch["loss_mask"]].tolist()


def flat(rows):
    return pytest.approx([value for row in rows for value in row], abs=1e-4)


def values_of(critic, trajectory):
    hidden = critic.model(input_ids=torch.tensor([trajectory["tokens"]])).last_hidden_state[0, :-1]
    return critic.score(hidden)[torch.tensor(trajectory["loss_mask"]).bool()[1:], 0]


@layouts
@pytest.mark.parametrize("name", [name for name in PRESETS if name != "distill"])
def test_a_preset_follows_its_paper(name, devices, tokens, pools, tiny_model):
    folder, pool = tiny_model(), pools[devices]
    batch, trajectories = rollouts_of(folder)
    kl_in_reward = name in ("rloo", "reinforce_pp", "ppo")
    gamma = 0.9 if name in ("reinforce_pp", "ppo") else 1.0
    settings = AlgorithmSettings(name=name, kl_coef=0.05 * kl_in_reward, gamma=gamma)
    algorithm = Algorithm(settings, papers.LIMIT, passes_per_step=2)
    policy = PolicyGroup(
        pool, PolicyWorker, context(tokens), ModelSource(folder), training_of(algorithm)
    )
    roles, penalties, values = [], None, None
    if kl_in_reward:
        initial = tiny_model(seed=1)
        roles.append(ReferenceGroup(pool, ReferenceWorker, context(tokens), ModelSource(initial)))
        model = reference.load(initial)
        penalties = [
            (
                0.05
                * (
                    reference.sampled(t, "logprobs")
                    - reference.logprobs(model, t["tokens"], t["loss_mask"])
                )
            ).tolist()
            for t in trajectories
        ]
    if name == "ppo":
        source = ModelSource(tiny_model(**CLASSIFIER), head="score")
        training = training_of(algorithm, ValueObjective(0.2))
        roles.append(CriticGroup(pool, CriticWorker, context(tokens), source, training))
        critic = reference.load(source.folder, transformers.AutoModelForSequenceClassification)
        values = [values_of(critic, each).tolist() for each in trajectories]
    policy.ready.result()

    batch = algorithm.with_advantages(annotated(batch, roles))
    raw = papers.advantages(name, trajectories, values, penalties, gamma)
    expected = papers.whitened(raw) if name in ("reinforce_pp", "ppo") else raw
    assert sampled(batch, "advantages") == flat(expected)

    policy.learn(batch, 1).result()
    model = reference.load(folder)
    papers.two_passes(name, model, trajectories, expected, LR)
    trained = policy.broadcast(whole_weights).result()[0]
    reference.assert_same_change(weights(folder), model.state_dict(), trained)

    if name == "ppo":
        assert sampled(batch, "values") == flat(values)
        roles[-1].learn(batch, 1).result()
        old = torch.tensor(sum(values, []), dtype=torch.float64)  # noqa: RUF017
        returns = old + torch.tensor(sum(raw, []))  # noqa: RUF017
        for _ in range(2):
            new = torch.cat([values_of(critic, each) for each in trajectories])
            bounded = torch.max(torch.min(new, old + 0.2), old - 0.2)
            reference.sgd(
                critic, torch.max((new - returns) ** 2, (bounded - returns) ** 2).mean() / 2, LR
            )
        assert (new - old).abs().max() > 0.2
        trained = roles[-1].broadcast(whole_weights).result()[0]
        reference.assert_same_change(weights(source.folder), critic.state_dict(), trained)


@layouts
def test_a_reward_model_reads_its_own_template_and_vocabulary(devices, tokens, pools, tiny_model):
    words = (*tiny.WORDS[:4], *reversed(tiny.WORDS[4:]), "extra")
    source = ModelSource(tiny_model(**CLASSIFIER, words=words), head="score")
    prompt, responses = [{"role": "user", "content": "a b"}], ["c", "", "1 2 3 d e"]
    batch = Batch.of(
        [Episode.of([1, 5], [0, 1], reward=1.0, prompt=prompt, response=r) for r in responses]
    )
    group = RewardModelGroup(pools[devices], RewardModelWorker, context(tokens), source, 0.5)
    model = reference.load(source.folder, transformers.AutoModelForSequenceClassification)
    model.config.pad_token_id = None  # The chat ends with EOS, which is no padding.
    texts = [f"user a b </s> assistant {response} </s>" for response in responses]
    scores = [
        model(
            **tiny.tokenizer(words)(t, return_tensors="pt", return_token_type_ids=False)
        ).logits.item()
        for t in texts
    ]
    rewards = annotated(batch, [group])["reward"].tolist()
    assert rewards == pytest.approx([1 + 0.5 * score for score in scores], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("grpo", {"loss_type": "dapo"}),
        ("dr_grpo", {"loss_type": "dr_grpo"}),
        ("dapo", {"loss_type": "dapo", "epsilon_high": 0.28}),
        ("cispo", {"loss_type": "cispo", "epsilon_high": 5.0}),
        (
            "gspo",
            {
                "loss_type": "grpo",
                "importance_sampling_level": "sequence",
                "epsilon": 3e-4,
                "epsilon_high": 4e-4,
            },
        ),
    ],
)
def test_trl_agrees_on_one_batch(name, theirs, trl, pools, tiny_model, tmp_path):
    import datasets

    folder = tiny_model()
    batch, _ = rollouts_of(folder)
    algorithm = Algorithm(AlgorithmSettings(name=name, correction="none"), papers.LIMIT)
    noise = torch.randn(len(batch["tokens"]), generator=torch.Generator().manual_seed(0))
    batch = algorithm.with_advantages(batch).with_tokens(old_logprobs=batch["logprobs"] + noise)
    policy = PolicyGroup(
        pools[2], PolicyWorker, context(30), ModelSource(folder), training_of(algorithm)
    )
    policy.learn(batch, 1).result()

    config = trl.GRPOConfig(
        tmp_path,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        max_completion_length=papers.LIMIT,
        **theirs,
    )
    tokenizer, data = tiny.tokenizer(), datasets.Dataset.from_list([{"prompt": "a"}])
    tokenizer.pad_token = "<unk>"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    trainer = trl.GRPOTrainer(model, lambda **_: [0.0], config, data, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1

    def padded(name, responses):
        parts = [
            x[m == responses]
            for x, m in zip(batch.split(name), batch.split("loss_mask"), strict=True)
        ]
        side = "right" if responses else "left"
        return torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_side=side)

    batch = batch.with_tokens(ones=torch.ones_like(batch["tokens"]))
    inputs = {
        "prompt_ids": padded("tokens", False),
        "prompt_mask": padded("ones", False),
        "completion_ids": padded("tokens", True),
        "completion_mask": padded("ones", True),
        "advantages": padded("advantages", True)[:, 0],
        "old_per_token_logps": padded("old_logprobs", True),
        "num_items_in_batch": batch["loss_mask"].sum(),
    }
    reference.sgd(model, trainer._compute_loss(model.train(), inputs), LR)
    trained = policy.broadcast(whole_weights).result()[0]
    reference.assert_same_change(weights(folder), model.state_dict(), trained)


class Counting(PolicyWorker):
    def update(self, batch, *_):
        self.rows = len(batch)
        return {"skipped": 0}


@pytest.mark.parametrize(("unit", "sizes"), [("row", [2, 2]), ("group", [0, 4])])
def test_a_group_stays_on_one_rank_if_the_objective_needs_it(unit, sizes, pools, tiny_model):
    training = training_of(Algorithm(AlgorithmSettings(), 8), ValueObjective(0.2, unit))
    group = PolicyGroup(pools[2], Counting, context(30), ModelSource(tiny_model()), training)
    batch = Batch.of([Episode.of([1, 2, 3], [0, 1, 1], reward=1.0)] * 4)
    group.learn(batch.with_tokens(values=torch.zeros(12)), 1).result()
    assert sorted(group.broadcast(lambda worker: worker.rows).result()) == sizes
