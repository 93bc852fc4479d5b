"""The examples that use other libraries: each takes a step on a tiny random model.

A whole tool call is one word of the model's vocabulary, so that it does make calls.
"""

import json
import os
import re
import runpy
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import hybridrl
from tests import tiny
from tests.manual.shell import SMALL, output_of
from tests.runs import ROOT, lines, metrics, rollouts

RUN = Path("runs/mine")
TEMPLATE = tiny.TEMPLATE.replace(
    "<s> ", "<s> {% for tool in tools or () %}{{ tool.function.name }} {% endfor %}"
).replace(
    "</s>", "{% for c in m.tool_calls %}<tool_call>{{ c | tojson }}</tool_call>{% endfor %} </s>"
)
ROLES = (*tiny.WORDS[:6], "system", "tool")
EVEN = {"initializer_range": 0.02}
"""Such a model says each word about as often as any other."""


def call(name, **arguments):
    text = json.dumps({"name": name, "arguments": arguments}, separators=",:")
    return f"<tool_call>{text}</tool_call>"


HAND_OFF = call("transfer_to_solver")
PRODUCT = call("calculate", left=6, operation="*", right=7)
BOXES = {rf"\boxed{{{n}{end}}}": str(n) for n in (1, 2, 3) for end in ("", ".0")}
"""The answers of the three rows that stand in for GSM8K, each in two spellings."""
STOPS = f"rollout.stop_strings={json.dumps(['</tool_call>', *BOXES])}"


def take_step(name, model, *overrides):
    """Train with an example's recipe, and return each episode's lines of the rollout log."""
    Path("template.jinja").write_text(TEMPLATE)
    Path("Qwen/Qwen3-1.7B").symlink_to(model)
    own = ["data.chat_template=template.jinja", "data.chat_template_args=null", f"run.dir={RUN}"]
    output_of("hybridrl", "train", f"examples/agents/{name}.yaml", *SMALL, *own, *overrides)
    (line,) = metrics(RUN)
    assert line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0
    episodes = defaultdict(list)
    for row in rollouts(RUN, 1):
        assert row["status"] == "ok", row["error"]
        episodes[row["episode"]].append(row)
    for branches in episodes.values():
        assert "refused_calls" not in branches[0]
        sampled = sum(each["tokens"] for each in branches[0]["calls"])
        assert sum(sum(row["loss_mask"]) for row in branches) == sampled
    return list(episodes.values())


def results_read(calls):
    """Yield each tool call with its result, which must have been added to the tokens before it."""
    for number, each in enumerate(calls[1:]):
        earlier = calls[number]
        if "parting" not in each:
            assert each["after"] == number
            assert each["reused"] == earlier["prompt_tokens"] + earlier["tokens"]
            (result,) = each["messages"]
            assert result["role"] == "tool"
            yield earlier["text"][earlier["text"].index("<tool_call>") :], result["content"]


def is_right(row):
    """Whether the last box of the last reply holds the sum that the prompt asks for."""
    boxed = [BOXES[x] for x in row["calls"][-1]["text"].split() if x in BOXES]
    return boxed[-1:] == [str(sum(map(int, row["prompt"][-1]["content"].split("+"))))]


def context_of(row, words):
    return " ".join(
        words[x] for x, mask in zip(row["tokens"], row["loss_mask"], strict=True) if not mask
    )


def test_a_hand_off_forks_the_episode_and_the_second_agent_uses_its_tool(folder, tiny_model):
    words = (*ROLES, "transfer_to_solver", "calculate", "42", *BOXES)
    # Several spellings, so that most replies make a call.
    words += tuple(letter + made for letter in "abcdef" for made in (HAND_OFF, PRODUCT))
    sizes = ["rollout.group_size=16", "rollout.max_new_tokens=2"]
    episodes = take_step("hand_off", tiny_model(words=words, **EVEN), STOPS, *sizes)
    forks = products = 0
    for branches in episodes:
        calls = branches[0]["calls"]
        handed = [n for n, each in enumerate(calls[:-1]) if each["text"].endswith(HAND_OFF)][:1]
        assert [n for n, each in enumerate(calls[1:]) if "parting" in each] == handed
        tools = [words[row["tokens"][1]] for row in branches]
        assert tools == ["transfer_to_solver", "calculate"][: 1 + len(handed)]
        results = [x for _, x in results_read(calls)]
        assert context_of(branches[-1], words).count("tool 42 </s>") == results.count("42")
        assert branches[0]["reward"] == is_right(branches[0])
        forks, products = forks + len(handed), products + results.count("42")
    assert forks >= 4 and products >= 2
    # The SDK raises when a reply is cut, and the example makes a wrong answer of that.
    cut = [row for row, *_ in episodes if row["finish_reason"] == "length"]
    assert cut and all(row["response"] == "" for row in cut)


def test_anthropics_client_reads_good_and_bad_results_on_one_branch(folder, tiny_model):
    answers = {
        PRODUCT: "42",
        call("calculate", left=1, operation="/", right=0): "Error: ZeroDivisionError",
        call("calculate", left=1): "Error: KeyError('right')",
        call("search"): "Error: there is no tool 'search'",
    }
    words = (*ROLES, "42", *BOXES, *(letter + made for letter in "ab" for made in answers))
    episodes = take_step(
        "anthropic_tools", tiny_model(words=words, **EVEN), STOPS, "rollout.group_size=16"
    )
    made = set()
    for (row,) in episodes:
        results = list(results_read(row["calls"]))
        assert len(results) == len(row["calls"]) - 1
        assert all(result.startswith(answers[said]) for said, result in results)
        read = context_of(row, words).count("tool 42 </s>")
        assert read == sum(said == PRODUCT for said, _ in results)
        assert row["reward"] == is_right(row)
        made.update(said for said, _ in results)
    assert made == answers.keys()


@pytest.fixture
def verifiers_python(tmp_path):
    if python := os.environ.get("HYBRIDRL_VERIFIERS_PYTHON"):
        return ROOT / python
    text = (ROOT / "examples/agents/verifiers_command.py").read_text()
    (requirement,) = re.findall(r'pip install "(.*)"', text)
    python = tmp_path / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", requirement], check=True)
    return python


@pytest.mark.slow
def test_verifiers_plays_and_scores_each_episode(verifiers_python, folder, tiny_model):
    # Where the recipe looks for it. verifiers makes a folder under HOME for each episode.
    python = Path(".venv-verifiers/bin/python")
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nHOME="{folder}" exec "{verifiers_python}" "$@"\n')
    python.chmod(0o755)
    model = tiny_model(words=(*ROLES, *BOXES), **EVEN)
    episodes = take_step(
        "verifiers_command", model, "rollout.group_size=6", "rollout.max_new_tokens=3"
    )
    outcomes = set()
    for (row,) in episodes:
        first, *later = row["calls"]
        assert len(later) == ("boxed" not in first["text"])
        for each in later:
            assert each["messages"][0]["content"].startswith("Give the final answer")
            assert each["reused"] == first["prompt_tokens"] + first["tokens"]
        assert row["reward"] == pytest.approx(is_right(row) + 0.1 * (not later))
        outcomes |= {("right", is_right(row)), ("reminded", bool(later))}
    assert len(outcomes) == 4


def test_reasoning_gym_gives_disjoint_sets_and_the_rewards(folder, tiny_model):
    import reasoning_gym

    guesses = {f"<answer>{x}</answer>": x for x in ("0", *(letter * 10 for letter in "aeinrst"))}
    model = tiny_model(words=(*ROLES, *guesses))
    own = [f"model.path={model}", "rollout.prompts_per_step=8", f"run.dir={RUN}"]
    output_of("python", "examples/reasoning_gym_task.py", *SMALL, *own)
    (line,) = metrics(RUN)
    assert line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0

    data = hybridrl.Recipe.load(RUN / "recipe.yaml").data
    sets = {x.name: reasoning_gym.create_dataset(x.name, size=2000, seed=0) for x in data.train}
    entries = {entry["question"]: (each, entry) for each in sets.values() for entry in each}
    for row in rollouts(RUN, 1):
        problems, entry = entries[row["prompt"][-1]["content"]]
        said = [None, *(guesses[x] for x in row["response"].split() if x in guesses)][-1]
        assert row["status"] == "ok"
        assert row["reward"] == pytest.approx(problems.score_answer(said, entry))
    assert any(0 < row["reward"] < 1 for row in rollouts(RUN, 1))

    score = runpy.run_path("examples/reasoning_gym_task.py")["score"]
    for taught, tested in zip(data.train, data.eval, strict=True):
        train, test = ({x["prompt"]: x for x in lines(each.path)} for each in (taught, tested))
        assert len(train) > 1500 and not train.keys() & test.keys()
        assert line[f"eval/{tested.name}/prompts"] == len(test) > 150
        for question, row in test.items():
            right = f"<answer>{entries[question][1]['answer']}</answer>"
            assert score(right, row["task"], row["entry"]) == 1
