"""The example scripts that have a recipe built in."""

import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
from PIL import ImageColor

import hybridrl
from tests.manual.shell import SMALL, output_of, run_script
from tests.runs import lines, metrics, rollouts, weights

RUN = Path("runs/mine")


def trained(script, *overrides):
    """The only step's metrics, and its prompts as one text."""
    output_of("python", f"examples/{script}", *overrides, *SMALL, f"run.dir={RUN}")
    (line,) = metrics(RUN)
    assert weights(RUN / "model") and "reward/parts/gsm8k" in line
    return line, json.dumps([each["prompt"] for each in rollouts(RUN, 1)])


@pytest.mark.parametrize("data", ["openai/gsm8k", "gsm8k/train.jsonl", None])
def test_the_quick_start_says_so_when_it_is_not_on_gsm8k(data, folder, capsys):
    if data != "openai/gsm8k":
        shutil.rmtree("openai")
    own = [f"data.train={data}"] if data == "gsm8k/train.jsonl" else []
    _, prompts = trained("grpo_gsm8k.py", *own)
    assert ("NOT on GSM8K" in capsys.readouterr().err) == (data is None)
    assert ("have now?" in prompts, "1 + " in prompts) == (data is None, data is not None)


def test_the_quick_start_has_a_recipe_for_gpus(folder, monkeypatch):
    recipes = []
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr(hybridrl, "train", recipes.append, raising=False)
    assert run_script("examples/grpo_gsm8k.py") == 0
    (recipe,) = recipes
    assert recipe.model.path.startswith("Qwen/") and recipe.data.eval[0].path == "openai/gsm8k"


def test_the_calculator_is_offered_and_evaluated(folder):
    line, _ = trained("gsm8k_calculator.py")
    assert "tools/calls" in line and line["eval/gsm8k/prompts"] == 3


def test_word_problems_train_and_are_tested_on_other_arithmetic(folder):
    line, prompts = trained("grpo_word_problems.py")
    assert "Then" in prompts
    assert line["eval/two_steps/prompts"] == line["eval/three_steps/prompts"] == 200
    data = hybridrl.Recipe.load(RUN / "recipe.yaml").data
    train, test = (
        {row["arithmetic"] for source in sources for row in lines(source.path)}
        for sources in (data.train, data.eval)
    )
    assert len(train) > 2000 and len(test) == 400 and not train & test


def test_a_word_problems_answer_follows_from_its_story(folder):
    printed = output_of("python", "examples/word_problems.py", "300", "3", "1")
    problems = [json.loads(line) for line in printed.splitlines()]
    assert len({problem["question"] for problem in problems}) == 300
    for problem in problems:
        told = [x for x in problem["question"].split(". ") if re.search(r"\d", x)]
        changes = [
            int(re.search(r"\d+", x)[0]) * (-1 if re.search("gives|loses|sells", x) else 1)
            for x in told
        ]
        assert len(changes) == 4 and sum(changes) == int(problem["answer"]) > 0


def test_grpo_goes_on_from_the_export_of_sft(folder):
    shared = [x for x in SMALL if not x.startswith(("rollout.prompts", "rollout.group"))]
    own = [f"grpo.{x}" for x in SMALL if x not in shared]
    few = "data.eval=exam.jsonl", "data.max_prompt_tokens=200"
    output_of("python", "examples/sft_then_grpo.py", *shared, *own, *few, f"run.dir={RUN}")
    assert hybridrl.Recipe.load(RUN / "grpo/recipe.yaml").model.path == str(
        (RUN / "sft/model").resolve()
    )
    assert "eval/exam/loss" in metrics(RUN / "sft")[0] and "reward/mean" in metrics(RUN / "grpo")[0]
    for row in lines(RUN / "sft/data/train-2/rows.jsonl")[:100]:
        sums = re.findall(r"(\d+) ([+-]) (\d+) = (\d+)", row["completion"])
        assert [int(a) + int(sign + b) for a, sign, b, _ in sums] == [int(x[3]) for x in sums]
        assert len(sums) == 3 and row["completion"].endswith(f"The answer is {row['answer']}.")


def test_the_pictures_answer_is_the_colour_that_covers_least(folder):
    example = runpy.run_path("examples/grpo_pictures.py")
    for row in example["pictures"](30, seed=1):
        (_, least), *others = sorted(row["images"][0].getcolors())
        assert least == ImageColor.getrgb(row["answer"]) and len(others) == 3
    reward = example["names_the_colour"]
    assert [reward(x, "red") for x in (" Red.", "It is red", "red or blue", "")] == [1, 1, 0, 0]
