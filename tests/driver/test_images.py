"""Whole runs on images, against plain transformers in float64."""

import functools
import json
import random
import re
import shutil

import PIL.Image
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.nn.functional import logsigmoid

import hybridrl
from hybridrl.backends.hf.meta_model import find_source
from hybridrl.backends.hf.vision import Vision, vision_of
from hybridrl.cli import main
from hybridrl.core.errors import InputError
from hybridrl.driver.preflight import plan_without_data
from tests import reference, runs, seeing, tiny
from tests.runs import largest_gap, metrics, needs_vllm, rollouts, weights
from tests.seeing import noise, processor_of

LR = 0.3
ROWS = [
    *({"prompt": "<image> 1 a", "answer": "a", "images": [noise(seed)]} for seed in range(5)),
    {"prompt": "2 b", "answer": "b", "images": []},
    {"prompt": "3 <image> 4 <image> c", "answer": "c", "images": [noise(5, (40, 130)), noise(0)]},
    {"prompt": "d", "answer": "d", "images": [noise(6, (100, 100))]},
]
IN_A_TOWER = re.compile("vision|visual|connector|projector")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def train(model, folder, *layers, rows=ROWS):
    settings = {
        "data": {"train": seeing.save_rows(folder / "data", rows), "shuffle": False},
        "rollout": {"prompts_per_step": len(rows), "group_size": 3, "max_new_tokens": 6},
        "train": {"optimizer": "sgd", "lr": LR, "max_grad_norm": 0},
    }
    return runs.train(model, folder, settings, *layers)


def logprobs(model, line, rows=ROWS):
    images = rows[line["group"]]["images"]
    return seeing.logprobs(model, line["tokens"], line["loss_mask"], images)


def assert_like_float64(folder, run, tower, kl_coef=0.0, rows=ROWS):
    model, initial = reference.load(folder), reference.load(folder)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(tower == "trained" or not IN_A_TOWER.search(name))
    for step in range(1, len(metrics(run)) + 1):
        lines, loss = rollouts(run, step), 0
        for line, advantage in zip(lines, reference.grpo_advantages(lines), strict=True):
            found = logprobs(model, line, rows)
            torch.testing.assert_close(
                found, reference.sampled(line, "logprobs"), atol=2e-3, rtol=0
            )
            loss -= advantage * found.sum()
            if kl_coef:
                difference = logprobs(initial, line).detach() - found
                loss += kl_coef * (difference.exp() - difference - 1).sum()
        reference.sgd(model, loss / sum(sum(line["loss_mask"]) for line in lines), LR)
    assert_same_weights(initial, model, run, tower)


def assert_same_weights(initial, model, run, tower):
    start, end = initial.state_dict(), model.state_dict()
    found = reference.load(run / "model").state_dict()
    # A key's bias has no gradient but for rounding, and CLIP's last layer is not used.
    moved = {name: x for name, x in start.items() if (end[name] - x).abs().max() > 1e-7}
    assert any(map(IN_A_TOWER.search, moved)) == (tower == "trained")
    reference.assert_same_change(moved, end, found)
    for name in start.keys() - moved.keys():
        torch.testing.assert_close(found[name], start[name], atol=1e-6, rtol=0)


@pytest.mark.parametrize("tower", ["frozen", "trained"])
@pytest.mark.parametrize("family", [*seeing.FAMILIES, *map(slow, seeing.MORE_FAMILIES)])
def test_two_steps_match_float64(family, tower, vision_model, tmp_path):
    settings = {"model.tower": tower, "train.tokens_per_microbatch": 90}
    run = train(vision_model(family), tmp_path, settings)
    assert largest_gap(run) < 1e-5
    assert_like_float64(vision_model(family), run, tower)


def through_vllm(family):
    """Its CPU build has no two-way attention, and gated DeltaNet only in bfloat16."""
    return "transformers" if family.startswith(("Gemma", "Qwen3.5")) else "vllm"


@needs_vllm
@pytest.mark.parametrize(
    ("family", "tower"),
    [
        ("Qwen3-VL", "trained"),
        *(slow(family, "trained") for family in seeing.FAMILIES if family != "Qwen3-VL"),
        *(slow(family, "frozen") for family in seeing.FAMILIES),
    ],
)
def test_they_match_on_two_devices_through_vllm(family, tower, vision_model, tmp_path):
    settings = {"model.tower": tower, "cluster.devices": 2, "rollout.engine": "auto"}
    run = train(vision_model(family), tmp_path, settings)
    assert json.loads((run / "plan.json").read_text())["choices"]["engine"] == through_vllm(family)
    assert largest_gap(run) < 1e-5
    assert_like_float64(vision_model(family), run, tower)


@needs_vllm
def test_vllm_forgets_the_features_that_older_weights_made(vision_model, tmp_path):
    """The generator is dedicated, since a colocated one's sleep empties vLLM's caches anyway."""
    dedicated = {"cluster.devices": 2, "rollout": {"engine": "vllm", "devices": 1}}
    run = train(vision_model(), tmp_path, dedicated, {"model.tower": "trained"})
    assert_like_float64(vision_model(), run, "trained")


@needs_vllm
@pytest.mark.slow
def test_vllm_takes_llavas_tower_under_its_published_names_too(vision_model, tmp_path):
    folder = shutil.copytree(vision_model("LLaVA"), tmp_path / "model")
    tensors = {k.replace("tower.", "tower.vision_model."): x for k, x in weights(folder).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"model.tower": "trained", "cluster.devices": 1, "rollout.engine": "vllm"}
    assert_like_float64(str(folder), train(str(folder), tmp_path, settings), "trained")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind"), [("Gemma 3", "sequence"), ("Qwen3-VL", "sequence"), ("Qwen3.5", "tensor")]
)
def test_they_match_in_a_parallel_layout(family, kind, vision_model, tmp_path):
    layout = {"cluster.devices": 2, "train": {f"{kind}_parallel": 2, "recomputed_layers": 1}}
    run = train(vision_model(family), tmp_path, layout, {"model.tower": "trained"})
    assert_like_float64(vision_model(family), run, "trained")


@pytest.mark.slow
def test_a_rank_with_no_image_keeps_the_collectives(vision_model, tmp_path):
    rows = [ROWS[0], {"prompt": "2 3 4 5 6 b", "answer": "b", "images": []}]
    settings = {"cluster.devices": 2, "model.tower": "trained"}
    run = train(vision_model(), tmp_path, settings, rows=rows)
    assert_like_float64(vision_model(), run, "trained", rows=rows)


def test_the_reference_sees_the_images(vision_model, tmp_path):
    run = train(vision_model(), tmp_path, {"algorithm.kl_coef": 0.5})
    assert_like_float64(vision_model(), run, "frozen", kl_coef=0.5)


@pytest.mark.parametrize("tower", ["frozen", "trained"])
def test_an_image_goes_through_the_tower_once_and_its_prompt_is_shared(
    tower, vision_model, tmp_path, monkeypatch
):
    seen, features = [], Vision.features
    monkeypatch.setattr(Vision, "features", lambda *given: seen.append(1) or features(*given))
    run = train(vision_model(), tmp_path, {"model.tower": tower, "train.steps": 1}, rows=ROWS[:5])
    lines = rollouts(run, 1)
    prompts = {line["group"]: line["loss_mask"].index(1) for line in lines}
    assert len(seen) == len(prompts) == 5
    responses = sum(sum(line["loss_mask"]) - 1 for line in lines)
    assert metrics(run)[0]["tokens/computed"] <= sum(prompts.values()) + responses


def test_lora_adapts_only_the_text_and_is_its_own_reference(vision_model, tmp_path):
    run = train(vision_model(), tmp_path, {"model.lora_rank": 4, "algorithm.kl_coef": 0.1})
    start, end = weights(vision_model()), weights(run / "model")
    moved = [name for name in start if not start[name].equal(end[name])]
    assert moved and not any(map(IN_A_TOWER.search, moved))
    assert largest_gap(run) < 1e-5 and abs(metrics(run)[0]["kl"]) < 1e-6 < metrics(run)[1]["kl"]


def test_the_critic_tells_the_images_apart(vision_model, tmp_path):
    values = []

    def loop(run):
        for step in run.remaining_steps():
            batch = run.algorithm.with_advantages(run.annotate(run.rollouts.next_batch()))
            run.record(step, batch, run.update(batch, step))
        firsts = zip(batch.split("values"), batch.split("loss_mask"), strict=True)
        values.extend(round(float(own[mask][0]), 6) for own, mask in firsts)

    data = {"data.train": seeing.save_rows(tmp_path / "data", ROWS[:4]), "algorithm.name": "ppo"}
    hybridrl.train(runs.toy_recipe(vision_model(), tmp_path, runs.IN_PROCESS, data), loop)
    assert len(values) == 16 and len(set(values)) == 4


def test_a_teacher_and_a_reward_model_see_them(vision_model, tmp_path):
    teacher = vision_model(seed=1)
    run = train(vision_model(), tmp_path, {"algorithm.name": "distill", "teacher.path": teacher})
    model, lines = reference.load(teacher), rollouts(run, 1)
    gaps = torch.cat([reference.sampled(x, "logprobs") - logprobs(model, x) for x in lines])
    assert metrics(run)[0]["teacher_kl"] == pytest.approx(gaps.mean().item(), rel=1e-3)

    pairs = [row | {"chosen": "a", "rejected": "b"} for row in ROWS]
    judge = train_on_replies("reward_model", vision_model(), tmp_path / "judge", pairs) / "model"
    settings = {"reward_model.path": str(judge), "rollout.max_new_tokens": 1, "train.steps": 1}
    settings |= {"rollout": {"temperature": 0.01}, "data.train": [ROWS[0], ROWS[1]] * 4}
    lines = rollouts(train(vision_model(), tmp_path / "judged", settings), 1)
    assert lines[0]["extra_reward"] == pytest.approx(lines[6]["extra_reward"], abs=1e-5)
    assert abs(lines[0]["extra_reward"] - lines[3]["extra_reward"]) > 1e-4


def train_on_replies(name, model, folder, rows, *layers):
    settings = {
        "model.path": model,
        "algorithm.name": name,
        "data": {"train": seeing.save_rows(folder / "data", rows), "shuffle": False},
        "train": {"steps": 2, "rows_per_step": len(rows), "optimizer": "sgd", "lr": LR},
        "train.max_grad_norm": 0,
        "run.dir": str(folder / "run"),
    }
    return hybridrl.train(hybridrl.Recipe.load(settings, runs.IN_PROCESS, *layers))


@pytest.mark.parametrize(("name", "family"), [("sft", "Gemma 3"), ("dpo", "SmolVLM")])
def test_sft_and_dpo_match_float64(name, family, vision_model, tmp_path):
    folder, sides = vision_model(family), {"chosen": "e f", "rejected": "g"}
    rows = [row | sides for row in ROWS]
    run = train_on_replies(name, folder, tmp_path, rows, {"model.tower": "trained"})
    model, initial, processor = reference.load(folder), reference.load(folder), processor_of(folder)

    def of(source, row, side):
        text = row["prompt"] if "<" in row["prompt"] or not row["images"] else "<image> d"
        text = f"<s> user {text.replace('<image>', processor.image_token)} </s> assistant"
        prompt = processor(row["images"] or None, text, add_special_tokens=False)["input_ids"][0]
        reply = processor.tokenizer.encode(f"{row[side]} </s>", add_special_tokens=False)
        mask = [0] * len(prompt) + [1] * len(reply)
        return seeing.logprobs(source, [*prompt, *reply], mask, row["images"], masked=False)

    def margins(source):
        return torch.stack(
            [of(source, x, "chosen").sum() - of(source, x, "rejected").sum() for x in rows]
        )

    for _ in range(2):
        if name == "sft":
            loss = -torch.cat([of(model, row, "chosen") for row in rows]).mean()
        else:
            loss = -logsigmoid(0.1 * (margins(model) - margins(initial).detach())).mean()
        reference.sgd(model, loss, LR)
    assert_same_weights(initial, model, run, "trained")


def test_a_placeholder_is_never_sampled_even_if_the_model_likes_it_best(vision_model, tmp_path):
    folder = shutil.copytree(vision_model("LLaVA"), tmp_path / "model")
    tensors = weights(folder)
    (head,) = (name for name in tensors if "lm_head" in name)
    (embedding,) = (name for name in tensors if "embed_tokens" in name)
    tensors[embedding][:, 0], tensors[head][seeing.PLACEHOLDER, 0] = 3, 5
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    run = train(str(folder), tmp_path, {"train.steps": 1})
    line, model = rollouts(run, 1)[0], reference.load(str(folder))
    unmasked = seeing.distributions(
        model, line["tokens"], line["loss_mask"], ROWS[0]["images"], False
    )
    assert (unmasked.argmax(1) == seeing.PLACEHOLDER).all()
    sampled = torch.cat([reference.sampled(each, "tokens") for each in rollouts(run, 1)])
    assert seeing.PLACEHOLDER not in sampled and largest_gap(run) < 1e-5


def test_a_resume_and_a_replay_give_the_same_weights(vision_model, tmp_path):
    settings = {"model.tower": "trained", "train.optimizer": "adamw", "train.lr": 1e-2}
    run = train(vision_model(), tmp_path, settings)
    unbroken = weights(run / "model")
    replay = {"rollout.replay": str(run / "rollouts"), "data.train": [{"prompt": "a"}]}
    replayed = weights(train(vision_model(), tmp_path / "replay", settings, replay) / "model")
    train(vision_model(), tmp_path / "resumed", settings, {"train.steps": 1})
    resumed = weights(train(vision_model(), tmp_path / "resumed", settings) / "model")
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    torch.testing.assert_close(replayed, unbroken, rtol=0, atol=0)

    other = [ROWS[0] | {"images": [noise(9)]}, *ROWS[1:]]
    with pytest.raises(InputError, match="the data is not the one"):
        train(vision_model(), tmp_path, settings, {"train.steps": 3}, rows=other)


@pytest.mark.parametrize("family", ["Qwen3-VL", "SmolVLM"])
def test_an_export_sees_as_the_run_did_with_its_bound_on_pixels(family, vision_model, tmp_path):
    settings = {"data.max_image_pixels": 1024, "model.tower": "trained", "checkpoint.every": 1}
    run = train(vision_model(family), tmp_path, settings)
    assert main(["export", str(run), "--step=1", f"--output={tmp_path / 'export'}"]) == 0
    model, line = reference.load(str(tmp_path / "export")), rollouts(run, 2)[-1]
    assert line["tokens"].count(seeing.PLACEHOLDER) == (1 if family == "Qwen3-VL" else 4)
    chat = [{"role": "user", "content": [{"type": "image", "image": ROWS[-1]["images"][0]}]}]
    chat[0]["content"].append({"type": "text", "text": "d"})
    options = {"add_generation_prompt": True, "tokenize": True, "add_special_tokens": False}
    (ids,) = processor_of(model.name_or_path).apply_chat_template(chat, **options)
    assert list(ids) == line["tokens"][: line["loss_mask"].index(1)]
    torch.testing.assert_close(
        logprobs(model, line), reference.sampled(line, "logprobs"), atol=1e-4, rtol=0
    )


def test_rewards_get_the_images_in_a_run_and_from_its_log(vision_model, tmp_path, capsys):
    reward = [f"{runs.REWARDS}:{name}" for name in ("total_width", "widths_as_in_trl")]
    run = train(vision_model(), tmp_path, {"reward": reward, "train.steps": 1})
    expected = [2 * sum(x.width for x in row["images"]) for row in ROWS for _ in range(3)]
    assert [line["reward"] for line in rollouts(run, 1)] == expected
    capsys.readouterr()
    assert main(["score", str(run / "rollouts/000001.jsonl")]) == 0
    assert [json.loads(x)["reward"] for x in capsys.readouterr().out.splitlines()] == expected


@pytest.mark.parametrize("name", ["total_width", "widths_among_keywords"])
def test_they_get_those_of_a_file_of_responses(name, tmp_path, capsys):
    file = seeing.save_rows(tmp_path, [row | {"response": "a"} for row in ROWS])
    assert main(["score", file, f"--reward={runs.REWARDS}:{name}"]) == 0
    found = [json.loads(x)["reward"] for x in capsys.readouterr().out.splitlines()]
    assert found == [sum(x.width for x in row["images"]) for row in ROWS]


def test_a_runs_log_is_data_for_sft(vision_model, tmp_path):
    settings = {"rollout.max_new_tokens": 60, "train.steps": 1}
    logs = train(vision_model(), tmp_path, settings) / "rollouts"
    data = {"data.train": str(logs), "train": {"steps": 1, "rows_per_step": 3}}
    lines = rollouts(train_on_replies("sft", vision_model(), tmp_path / "sft", ROWS, data), 1)
    assert lines[0]["images"] == rollouts(logs.parent, 1)[0]["images"]


COLOURS = {"a": (220, 30, 30), "b": (30, 200, 30), "c": (30, 30, 220), "d": (230, 220, 30)}


@pytest.mark.parametrize("shuffled", [False, slow(True)])
def test_a_tiny_model_learns_colours_unless_the_pictures_are_shuffled(
    shuffled, vision_model, tmp_path
):
    draw, answers = random.Random(0), [*COLOURS] * 120
    shown = draw.sample(answers, len(answers)) if shuffled else answers
    colours = ([value + draw.randint(-25, 25) for value in COLOURS[each]] for each in shown)
    rows = [
        {"prompt": "1", "answer": answer, "images": [PIL.Image.new("RGB", (32, 32), tuple(colour))]}
        for answer, colour in zip(answers, colours, strict=True)
    ]
    settings = {
        "reward": f"{runs.REWARDS}:copies",
        "rollout": {"prompts_per_step": 8, "group_size": 16, "max_new_tokens": 1},
        "train": {"steps": 60, "lr": 2e-3, "optimizer": "adamw", "max_grad_norm": 1},
        "algorithm.entropy_coef": 0.1,
    }
    run = train(vision_model("LLaVA"), tmp_path, settings, rows=rows)
    rewards = [line["reward/mean"] for line in metrics(run)]
    print(rewards[0], last := sum(rewards[-10:]) / 10)
    assert rewards[0] < 0.15
    assert last < 0.35 if shuffled else last > 0.9


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model.path": "text"}, "row 1: there is an image, and the model has no vision tower"),
        ({"model.tower": "none"}, "row 1: there is an image, and model.tower=none"),
        ({"data.max_prompt_tokens": 3}, "Raise it, or lower data.max_image_pixels"),
        ({"model": {"tower": "trained", "lora_rank": 2}}, "trains only adapters"),
        ({"cluster.devices": 2, "train.pipeline_parallel": 2}, "images reach only a model"),
        ({"algorithm.name": "distill", "teacher.path": "text"}, "teacher.path: the run has images"),
    ],
)
def test_what_cannot_see_is_refused_before_launch(settings, words, vision_model, tmp_path):
    text = tiny.save_model(tmp_path / "text", vocab_size=40)
    processor_of(vision_model()).tokenizer.save_pretrained(text)
    settings = {key: text if value == "text" else value for key, value in settings.items()}
    with pytest.raises(InputError, match=re.escape(words)):
        train(vision_model(), tmp_path, settings)
    assert not (tmp_path / "run/logs/trainer-0.log").exists()


def test_the_plan_counts_the_tower_only_if_it_is_loaded(vision_model):
    def planned(tower):
        settings = [
            f"model.path={vision_model()}",
            f"model.tower={tower}",
            "data.max_prompt_tokens=64",
        ]
        plan = plan_without_data(hybridrl.Recipe.load(settings, ["rollout.engine=transformers"]))
        assert ("tower is not counted" in plan.render()) == (tower == "auto")
        return plan.placements[0].phases["policy step"].total

    tensors = weights(vision_model())
    tower = sum(each.nbytes for name, each in tensors.items() if IN_A_TOWER.search(name))
    assert planned("auto") == planned("none")
    assert planned("frozen") - planned("none") >= tower
    assert planned("trained") - planned("frozen") >= 3 * tower  # A gradient and two moments.


def test_smolvlms_patches_keep_their_positions_in_bfloat16(vision_model):
    """The largest models have 27 patches a side, and 1/27 is far from any number in bfloat16."""
    source = find_source(vision_model("SmolVLM"), "model.path", False)
    config = source.config()
    config.vision_config.image_size = 27 * config.vision_config.patch_size
    model, looked_up = transformers.Idefics3ForConditionalGeneration(config).bfloat16(), []
    vision_of(config, source.folder, None, False).prepare(model)
    tower = model.model.vision_model
    tower.embeddings.position_embedding.register_forward_pre_hook(lambda _, x: looked_up.extend(x))
    pixels = torch.zeros(1, 3, *[config.vision_config.image_size] * 2)
    tower(pixels.bfloat16())
    tower.float()(pixels)
    assert looked_up[0].equal(looked_up[1]) and len(looked_up[0].unique()) > 600


@needs_vllm
def test_an_engines_ranks_must_share_the_towers_heads(vision_model):
    model = vision_model("LLaVA", num_attention_heads=4, num_key_value_heads=4)
    settings = {"model.path": model, "data.max_prompt_tokens": 64, "cluster.devices": 4}
    settings |= {"rollout.tensor_parallel": 4}
    plan_without_data(hybridrl.Recipe.load(settings))
    with pytest.raises(InputError, match=r"2 heads of the vision tower\. Use 1 or 2"):
        plan_without_data(hybridrl.Recipe.load(settings, {"model.tower": "frozen"}))
