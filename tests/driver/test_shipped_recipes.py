"""Each recipe under examples/recipes takes a step, on a tiny model of its own family.

The models and data sets are folders under their names on the hub, so the recipes find them.
"""

import json
import shutil
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from safetensors.torch import save_file

import hybridrl
from tests import seeing, tiny
from tests.backends.engines.kinds import needs_sglang
from tests.backends.megatron.cases import needs_megatron
from tests.runs import REWARDS, ROOT, metrics, needs_vllm, rollouts, weights
from tests.vocabularies import nemo_vocabulary, stand_in

NEMO, TULU = "mistralai/Mistral-Nemo-Instruct-2407", "allenai/RLVR-GSM-MATH-IF-Mixed-Constraints"
GEOMETRY = "qwen3_vl_geometry3k_1x8"
PROGRAMS = [f"```python\ndef f():\n    return {n}\n```" for n in (7, 8)]
BOXES = [r"\boxed{7}", r"\boxed{8}"]
SMALL = {
    "cluster.device_memory": None,
    "rollout": {"prompts_per_step": 4, "max_new_tokens": 5},
    "scoring.processes": 1,
    "train.steps": 1,
    "run.dir": "run",
}
DEDICATED = {"cluster.devices": 2, "rollout": {"devices": 1, "tensor_parallel": 1}}
# Each has its model's family and template, what that model likes to say, and a layout that fits.
QWEN_RECIPES = {
    "coder_7b_grpo_2x8": ("qwen2", "qwen2_5", PROGRAMS, {"cluster.devices": 2}),
    "coder_7b_grpo_2x8_dedicated": ("qwen2", "qwen2_5", PROGRAMS, DEDICATED),
    "lora_7b_24gib": ("qwen2", "qwen2_5", BOXES, {}),
    "lora_t4": ("qwen2", "qwen2_5", BOXES, {}),
    "qwen3_30b_async_4x8": (
        *("qwen3_moe", "qwen3", BOXES),
        DEDICATED | {"cluster.devices": 3, "train.expert_parallel": 2},
    ),
    "qwen3_30b_megatron_sglang_4x8": (
        *("qwen3_moe", "qwen3", BOXES),
        DEDICATED | {"cluster.devices": 3, "train": {"expert_parallel": 2, "pipeline_parallel": 1}},
    ),
    "qwen_7b_dapo_2x8": ("qwen2", "qwen2_5_base", BOXES, {"cluster.devices": 4}),
}
NEMO_RECIPES = {
    "nemo_12b_ppo_2x8": {"cluster.devices": 2},
    "nemo_12b_ppo_2x8_dedicated": {"cluster.devices": 2},
}


def save_rows(name, file, rows):
    path = Path(name, file).with_suffix(".parquet")
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def tulu_rows():
    """Few-shot GSM8K and MATH, two of whose answers are blank, and instructions to follow."""
    shot = "Question: What is 1 + 1?\nAnswer:1 + 1 = 2. So the answer is 2.\n\nQuestion: "
    rule = json.dumps({"func_name": "validate_no_commas", "N": None, "keyword_list": None})
    kinds = [(f"{shot}What is {n} + 7 - {n}?", "7", "gsm8k", None) for n in range(8)]
    kinds += [(f"{shot}Find $7x/x$ at $x={n + 1}$.", "7", "MATH", None) for n in range(8)]
    kinds += [(f"{shot}How many primes divide {n}?", "", "MATH", None) for n in (0, 1)]
    kinds += [(f"Tell of {n}. Use no commas.", rule, "ifeval", "No Commas") for n in range(16)]
    return [
        {
            "messages": [{"content": text, "role": "user"}],
            "ground_truth": truth,
            "dataset": dataset,
            "constraint_type": constraint,
            "constraint": constraint and "Refrain from the use of any commas.",
        }
        for text, truth, dataset, constraint in kinds
    ]


@pytest.fixture(autouse=True)
def data_sets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sums = [f"What is {n} - {n - 7}?" for n in range(7, 20)]
    exam, taught = sums[:1], sums[1:]
    save_rows(TULU, "data/train-00000-of-00001", tulu_rows())
    for split, questions in (("train", taught), ("test", exam)):
        rows = [{"question": x, "answer": "Subtract.\n#### 7"} for x in questions]
        save_rows("openai/gsm8k", f"main/{split}-00000-of-00001", rows)
    worked = [{"problem": x, "solution": r"It is $\boxed{7}$.", "answer": "7"} for x in exam]
    save_rows("HuggingFaceH4/MATH-500", "test", worked)
    save_rows("HuggingFaceH4/aime_2024", "data/train-00000-of-00001", worked)
    judged = {"solution": "7", "data_source": "math_dapo", "reward_model": {"ground_truth": "7"}}
    rows = [{"prompt": x, **judged} for x in taught]
    save_rows("open-r1/DAPO-Math-17k-Processed", "en/train-00000-of-00001", rows)
    rule = {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{"num_words": None}]}
    save_rows("google/IFEval", "train", [{"key": 1, "prompt": "Greet me with no comma.", **rule}])
    rows = [{"question": f"Write f. {x}", "test_cases": ["assert f() == 7"]} for x in taught]
    save_rows("TIGER-Lab/AceCode-87K", "data/train-00000-of-00001", rows)
    problem = {"task_id": "0", "prompt": 'def f():\n    """Give 7."""\n', "entry_point": "f"}
    problem |= {
        "canonical_solution": "    return 7\n",
        "test": "def check(g):\n    assert g() == 7",
    }
    save_rows("openai/openai_humaneval", "openai_humaneval/test-00000-of-00001", [problem])


def save_model(folder, family, tokenizer, likes=(), **changes):
    """Save a model that mostly says the tokens `likes`, so that its rewards differ."""
    rows = -(-len(tokenizer) // 64) * 64
    changes |= {"vocab_size": rows, "eos_token_id": tokenizer.eos_token_id}
    tiny.save_model(folder, family, dtype=torch.bfloat16, **changes)
    tokenizer.save_pretrained(folder)
    if likes:
        tensors = weights(folder)
        tensors["model.embed_tokens.weight"][:, 0] = 8.0
        tensors["lm_head.weight"][:, 0] = 0.0
        tensors["lm_head.weight"][tokenizer.convert_tokens_to_ids(likes), 0] = 2.5
        save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})


def take_steps(name, *layers):
    run = hybridrl.train(
        hybridrl.Recipe.load(ROOT / f"examples/recipes/{name}.yaml", SMALL, *layers)
    )
    last = metrics(run)[-1]
    assert 0 < last["grad_norm"] < float("inf")
    assert {x["status"] for x in rollouts(run, 1)} == {"ok"}
    return run


def take_ppo_steps(name, caplog, *layers):
    """The template is the one that Mistral's own package makes for Nemo's vocabulary."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(nemo_vocabulary()))
    save_model(NEMO, "mistral", tokenizer, ["7", "8", ",", "</s>"], sliding_window=None)
    shutil.copy(nemo_vocabulary(), Path(NEMO, "tekken.json"))
    judge = {"head": "SequenceClassification", "num_labels": 1}
    save_model("Skywork/Skywork-Reward-V2-Llama-3.1-8B", "llama", stand_in("llama3_1")[0], **judge)
    run = take_steps(name, {"critic.warmup_steps": 0}, *layers)
    assert "2 of 34 rows cannot be scored" in caplog.text
    assert metrics(run)[-1]["critic/grad_norm"] > 0

    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    makers = MistralTokenizer.from_file(nemo_vocabulary())
    exported = transformers.AutoTokenizer.from_pretrained(run / "model")
    for row in rollouts(run, 1):
        expected = makers.encode_chat_completion(ChatCompletionRequest(messages=row["prompt"]))
        assert row["tokens"][: row["loss_mask"].index(1)] == expected.tokens
        assert exported.apply_chat_template(row["prompt"])["input_ids"] == expected.tokens


def test_every_recipe_has_a_test():
    names = {path.stem for path in (ROOT / "examples/recipes").iterdir()}
    assert names == {*QWEN_RECIPES, *NEMO_RECIPES, GEOMETRY}


def test_nemo_takes_a_ppo_step_in_one_process(caplog):
    alone = {"cluster": {"devices": 1, "debug": True}, "rollout.engine": "transformers"}
    take_ppo_steps("nemo_12b_ppo_2x8", caplog, alone, {"data.eval": None, "eval.every": None})


@pytest.mark.slow
@needs_vllm
@pytest.mark.parametrize("name", NEMO_RECIPES)
def test_a_nemo_recipe_takes_a_ppo_step(name, caplog):
    take_ppo_steps(name, caplog, NEMO_RECIPES[name])


@pytest.mark.slow
@needs_vllm
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[needs_megatron, needs_sglang] * ("megatron" in name))
        for name in QWEN_RECIPES
    ],
)
def test_a_qwen_recipe_takes_a_step(name):
    family, template, answers, layout = QWEN_RECIPES[name]
    tokenizer, _ = stand_in(template, ["<|endoftext|>"])
    tokenizer.add_tokens(answers)
    if template.endswith("base"):
        tokenizer.eos_token = "<|endoftext|>"
    path = hybridrl.Recipe.load(ROOT / f"examples/recipes/{name}.yaml").model.path
    save_model(path, family, tokenizer, [*answers, "<|im_end|>"], hidden_size=128)
    run = take_steps(name, layout)
    assert {x["correct"] for x in rollouts(run, 1)} == {0, 1}


def test_the_geometry_recipe_takes_a_step_on_its_data_sets_layout(vision_model):
    shutil.copytree(vision_model("Qwen3-VL"), "Qwen/Qwen3-VL-8B-Instruct")
    Path(folder := "hiyouga/geometry3k/data").mkdir(parents=True)
    for split, seeds in (("train", range(4)), ("test", [4])):
        rows = [{"images": [seeing.noise(x)], "problem": "<image>x", "answer": "7"} for x in seeds]
        datasets.Dataset.from_list(rows).to_parquet(f"{folder}/{split}-00000-of-00001.parquet")
    alone = {"cluster": {"devices": 1, "debug": True}, "rollout.engine": "transformers"}
    run = take_steps(GEOMETRY, alone, {"reward": ["math", f"{REWARDS}:varied"]})
    assert all(len(line["images"]) == 1 for line in rollouts(run, 1))
