"""A trained reward model is a sequence classifier, which scores a chat as its training did."""

import json
import re

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import hybridrl
from hybridrl.backends.hf.lora import Lora
from hybridrl.backends.hf.meta_model import ModelSource, build_meta_model
from hybridrl.backends.hf.names import from_checkpoint, stored_tensors
from hybridrl.cli import main
from hybridrl.core.errors import InputError
from hybridrl.driver import models
from hybridrl.driver.export_defaults import classifier_pad_token
from hybridrl.outputs.checkpoints.export import export
from hybridrl.outputs.checkpoints.shards import tensor_reader
from hybridrl.outputs.storage import StoragePath
from tests import published, reference, tiny
from tests.backends.fsdp.more_families import ALL_FAMILIES
from tests.runs import IN_PROCESS, metrics, rollouts, toy_recipe, train, weights

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
CLASSIFIER = transformers.AutoModelForSequenceClassification
PAIRS = [
    {"prompt": f"{'5 ' * count}{x}", "chosen": f"{x} 1" + " 2" * count, "rejected": f"0 {x}"}
    for count, x in enumerate("abcd")
]
LORA = {"model.lora_rank": 2, "train": {"optimizer": "sgd", "lr": 0.1, "max_grad_norm": 0}}


def train_on_pairs(model, folder, *layers):
    settings = {
        "model.path": str(model),
        "algorithm.name": "reward_model",
        "data.train": {"rows": PAIRS},
        "train": {"steps": 3, "lr": 3e-3, "rows_per_step": len(PAIRS)},
        "checkpoint": {"every": 1, "keep": 3},
        "run.dir": str(folder / "run"),
    }
    on_ray = any("cluster.devices" in layer for layer in layers)
    return hybridrl.train(hybridrl.Recipe.load(settings, {} if on_ray else IN_PROCESS, *layers))


def scores_of(model, tokenizer, chats):
    """In one padded batch, as transformers' users do."""
    inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    return model(inputs["input_ids"], inputs["attention_mask"]).logits[:, 0]


def chats_of(reply):
    return [
        [{"role": "user", "content": x["prompt"]}, {"role": "assistant", "content": x[reply]}]
        for x in PAIRS
    ]


def assert_scores_as_in(line, model, tokenizer, tolerance=1e-4):
    assert abs(line["margin"]) > 20 * tolerance
    for reply in ("chosen", "rejected"):
        found = scores_of(model, tokenizer, chats_of(reply)).mean().item()
        assert found == pytest.approx(line[f"{reply}_reward"], abs=tolerance)


def towers_in(folder):
    return {name for name in weights(folder) if re.search("visual|vision|audio|multi_modal", name)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its model pads with the EOS that ends each chat, and its template writes no BOS."""
    folder = tmp_path_factory.mktemp("pairs")
    base = tiny.save_model(folder / "base", "qwen3", pad_token_id=tiny.EOS)
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = "</s>", tiny.TEMPLATE.removeprefix("<s> ")
    tokenizer.save_pretrained(base)
    return train_on_pairs(base, folder, {"data.system_prompt": "o p"})


@pytest.mark.parametrize("side", ["left", "right"])
def test_transformers_scores_a_padded_batch_as_training_did(run, side, tmp_path):
    assert main(["export", str(run), "--step=2", f"--output={tmp_path}"]) == 0
    model, report = CLASSIFIER.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and not (tmp_path / "generation_config.json").exists()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, padding_side=side)
    assert_scores_as_in(metrics(run)[2], model, tokenizer)


def test_ppo_takes_the_export_as_its_reward_model_and_critic(run, tiny_model, tmp_path):
    judge = str(run / "model")
    settings = {"algorithm.name": "ppo", "reward_model.path": judge, "critic.path": judge}
    rows = rollouts(train(tiny_model(), tmp_path, settings, {"train.steps": 1}), 1)
    chats = [[*x["prompt"], {"role": "assistant", "content": x["response"]}] for x in rows]
    tokenizer = transformers.AutoTokenizer.from_pretrained(judge)
    expected = scores_of(reference.load(judge, CLASSIFIER), tokenizer, chats).tolist()
    assert [x["extra_reward"] for x in rows] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_stored_run_is_evaluated_and_its_export_trains_on_from_its_head(run, tmp_path):
    data = {"data.system_prompt": "o p", "train.steps": 1}
    (line,) = metrics(train_on_pairs(run / "model", tmp_path, data))
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    assert_scores_as_in(line, reference.load(run / "model", CLASSIFIER), tokenizer)
    (held_out := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    assert main(["eval", str(run), f"data.eval={held_out}", f"--output={tmp_path}/eval"]) == 0
    summary = json.loads((tmp_path / "eval/summary.json").read_text())
    assert summary["eval/pairs/margin"] == pytest.approx(line["margin"], abs=1e-4)


@pytest.mark.parametrize(
    ("tokens", "ending", "expected"),
    [
        ({"pad_token": "<end>"}, "</s>", "<end>"),
        ({"pad_token": "</s>"}, "<end>", "</s>"),
        ({"pad_token": "<end>", "unk_token": "<unk>"}, "<end> </s>", "<s>"),
        ({"pad_token": "</s>", "extra_special_tokens": ["9"]}, "</s>", "9"),
        ({"pad_token": "</s>", "extra_special_tokens": ["new"]}, "</s>", "<s>"),
    ],
)
def test_the_pad_token_is_none_that_a_chat_ends_with(tokens, ending, expected, tiny_model):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens(tokens)
    tokenizer.chat_template = tiny.TEMPLATE.replace("</s>", ending)
    source, endings = ModelSource(tiny_model()), [tiny.EOS, tiny.SECOND_EOS]
    assert classifier_pad_token(tokenizer, source, endings) == expected


def test_lora_trains_the_whole_head_and_exports_it_as_peft_does(tiny_model, tmp_path):
    run = train_on_pairs(base := tiny_model(), tmp_path, LORA)
    for flags in (["--step=1", "--adapter"], ["--step=2", "--adapter"], ["--step=2"]):
        assert main(["export", str(run), *flags]) == 0
    first, second = (run / f"exports/00000{step}-adapter" for step in (1, 2))
    tokenizer = transformers.AutoTokenizer.from_pretrained(first)
    settings = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id, "dtype": torch.float64}

    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(
        first, is_trainable=True, **settings
    )
    before = {name: x.clone() for name, x in peft.get_peft_model_state_dict(model).items()}
    chosen, rejected = (scores_of(model, tokenizer, chats_of(x)) for x in ("chosen", "rejected"))
    reference.sgd(model, -(chosen - rejected).sigmoid().log().mean(), LORA["train"]["lr"])
    saved = peft.load_peft_weights(str(second))
    assert set(saved) == set(before) and "base_model.model.score.weight" in saved
    moved = {name: x for name, x in before.items() if "lora_A" not in name}  # B was zero.
    reference.assert_same_change(moved, peft.get_peft_model_state_dict(model), saved)

    merged = reference.load(run / "exports/000002", CLASSIFIER)
    assert_scores_as_in(metrics(run)[2], merged, tokenizer)
    again = train_on_pairs(second, tmp_path / "again", LORA, {"train.steps": 1})
    assert_scores_as_in(metrics(again)[0], merged, tokenizer)
    assert main(["export", str(again), "--adapter"]) == 0
    joined = peft.AutoPeftModelForSequenceClassification.from_pretrained(
        again / "exports/000001-adapter", **settings
    )
    assert joined.peft_config["default"].base_model_name_or_path == base
    both = joined, reference.load(again / "model", CLASSIFIER)
    found, expected = (scores_of(x, tokenizer, chats_of("chosen")) for x in both)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_the_head_is_no_target_of_lora(tiny_model):
    with pytest.raises(InputError, match="no linear layer called score"):
        models.check_lora_targets(
            ModelSource(tiny_model(), head="score", lora=Lora(2, 2, ("score",)))
        )


@pytest.mark.parametrize(
    "layout",
    [
        {},
        pytest.param({"cluster.devices": 2}, marks=pytest.mark.slow),
        pytest.param({"cluster.devices": 2, "train.pipeline_parallel": 2}, marks=pytest.mark.slow),
    ],
    ids=["one device", "sharded", "pipeline"],
)
def test_under_lora_a_bfloat16_model_has_a_float32_head_that_resumes(layout, tiny_model, tmp_path):
    base, settings = tiny_model(dtype=torch.bfloat16), LORA | {"model.dtype": "bfloat16"} | layout
    unbroken = train_on_pairs(base, tmp_path / "unbroken", settings)
    train_on_pairs(base, tmp_path, settings, {"train.steps": 1})
    exported = weights(train_on_pairs(base, tmp_path, settings) / "model")
    assert all(x.equal(exported[name]) for name, x in weights(unbroken / "model").items())
    assert {x.dtype for x in exported.values()} == {torch.bfloat16}
    read = tensor_reader(StoragePath(str(unbroken / "checkpoints/000003/policy")))
    head = read("model.score.weight")
    assert head.dtype == torch.float32 and not head.equal(head.bfloat16().float())
    assert exported["score.weight"].equal(head.bfloat16())


@pytest.mark.parametrize(
    "family",
    [
        x if x in ("Gemma 3", "Command R") else pytest.param(x, marks=pytest.mark.slow)
        for x in ALL_FAMILIES
    ],
)
def test_each_family_exports_a_classifier_that_loads_whole(family, tmp_path):
    folder = published.save_model(tmp_path / "source", ALL_FAMILIES[family])
    head = torch.randn(1, ModelSource(folder).config().get_text_config().hidden_size)
    dcp.save({"model": {"score.weight": head}}, checkpoint_id=tmp_path / "policy", no_dist=True)
    out, source = tmp_path / "export", ModelSource(folder, head="score")
    export(StoragePath(str(tmp_path)), source, tiny.tokenizer(), out)
    lost = set(published.text_tensors(folder)) - set(weights(out))
    assert all("lm_head" in name for name in lost)
    assert towers_in(out) == towers_in(folder)
    assert not any("lm_head" in name for name in weights(out))

    recipe = toy_recipe(folder, tmp_path, {"reward_model.path": str(out)})
    for with_weights in (False, True):
        found = models.sources_of(recipe, with_weights)["reward_model"]
    model = build_meta_model(found, torch.float32)
    tensors = dict(from_checkpoint(model, found.weights()))
    assert set(tensors) >= set(stored_tensors(model)) and tensors["score.weight"][...].equal(head)
    if type(model.config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        theirs, report = CLASSIFIER.from_pretrained(out, output_loading_info=True)
        assert not any(report.values()) and theirs.score.weight.equal(head)
        assert found.config().architectures == [type(theirs).__name__]
