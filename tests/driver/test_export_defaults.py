"""Loaded by plain transformers, an export is prompted, sampled and stopped as its run was."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import hybridrl
from hybridrl.cli import main
from hybridrl.core.config.data import DataSettings
from hybridrl.driver.export_defaults import template_defaults, with_defaults
from hybridrl.tasks.data.templates import ChatEncoder
from tests import tiny
from tests.runs import IN_PROCESS, rollouts, train

QUESTION = [{"role": "user", "content": "a b"}]
SYSTEM = "Say 'it' \"twice\": \\boxed{{ x }} %} {% é\n\U0001f600"
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
TEMPLATES = {
    "with a system role": "  <s> " + TURNS,
    "without one": "<s> {% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    + TURNS,
    "indented": "  {% if true %}<s> {% endif %}" + TURNS,
    "with a macro": "{% macro mode() %}{{ think }}{% endmacro %}<s> " + TURNS + "{{ mode() }}",
}


def exported(template, **settings):
    tokenizer, data = tiny.tokenizer(), DataSettings(chat_template=template, **settings)
    tokenizer.chat_template = with_defaults(template, template_defaults(tokenizer, data))
    return lambda messages, **more: tokenizer.apply_chat_template(messages, tokenize=False, **more)


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_a_bare_question_gets_the_prompt_of_training(template):
    arguments = {"think": False, "more": {"a": [1, None]}}
    render = exported(template, system_prompt=SYSTEM, chat_template_args=arguments)
    encoder = ChatEncoder(tiny.tokenizer(), template, arguments)
    later = [{"role": "assistant", "content": "c"}, {"role": "user", "content": "d"}]
    for turns in (QUESTION, QUESTION + later):
        trained = encoder.render([{"role": "system", "content": SYSTEM}, *turns], "")
        assert render(turns) == trained and SYSTEM in trained


def test_what_the_caller_gives_wins_and_nothing_is_said_twice():
    render = exported(TEMPLATES["with a macro"], system_prompt="x", chat_template_args={"think": 0})
    own = [{"role": "system", "content": "y"}, *QUESTION]
    assert render(own, think=1) == "<s> system: y;user: a b;1"
    render = exported(TEMPLATES["without one"], system_prompt="x")
    for content in ("a", "x\n\na", [{"type": "text", "text": "a"}]):
        assert render([{"role": "user", "content": content}]) == "<s> user: x\n\na;"


def test_a_run_that_adds_nothing_leaves_the_template_as_it_is():
    assert template_defaults(tiny.tokenizer(), DataSettings()) == ""


def look(letter: str) -> str:
    """Look a letter up."""
    return letter


@pytest.mark.parametrize("tools", [[], [f"{__file__}:look"]], ids=["one turn", "tools"])
def test_an_export_is_prompted_sampled_and_stopped_as_its_run(tools, tmp_path):
    folder = tiny.save_model(tmp_path / "source")
    own = {"eos_token_id": 3, "do_sample": True, "top_k": 1, "repetition_penalty": 1.3}
    Path(folder, "generation_config.json").write_text(json.dumps(own))
    template = tiny.TEMPLATE.removeprefix("<s> ") + "{% if not enable_thinking %} g h{% endif %}"
    data = {"system_prompt": "c c c", "chat_template_args": {"enable_thinking": True}}
    data |= {"chat_template": template, "prompt_template": "p {prompt}"}
    rollout = {"stop_tokens": "o", "stop_strings": "d", "temperature": 0.7, "top_p": 0.9}
    run = train(
        folder,
        tmp_path,
        {"data": data, "rollout": rollout, "train.steps": 1, "environment.tools": tools},
    )
    assert main(["export", str(run)]) == 0
    for export in (run / "model", run / "exports/000001"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(export)
        for each in rollouts(run, 1):
            question = each["prompt"][-1:]
            tokens = tokenizer.apply_chat_template(question, add_generation_prompt=True)
            assert tokens["input_ids"] == each["tokens"][: each["loss_mask"].index(1)]
        found = transformers.GenerationConfig.from_pretrained(export)
        assert found.eos_token_id == [3, tiny.EOS, tiny.WORDS.index("o")]
        assert (found.do_sample, found.temperature, found.top_p, found.top_k) == (True, 0.7, 0.9, 0)
        assert found.stop_strings == ["d"] and found.repetition_penalty in (None, 1)
        assert "\n    p {prompt}\n" in (export / "TRAINING.md").read_text()


HALF = {"model.dtype": "bfloat16"}


@pytest.mark.parametrize(
    "more",
    [
        {},
        pytest.param(HALF, marks=pytest.mark.slow),
        pytest.param(HALF | {"model.lora_rank": 8}, marks=pytest.mark.slow),
    ],
    ids=["float32", "bfloat16", "LoRA"],
)
def test_a_fine_tuned_base_model_keeps_its_sampling_and_stops_where_it_learnt_to(more, tmp_path):
    dtype = torch.bfloat16 if more else torch.float32
    folder = tiny.save_model(tmp_path / "source", "qwen3", dtype=dtype, eos_token_id=tiny.EOS)
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<end>"]})
    tokenizer.chat_template = None
    Path(folder, "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    own = {"eos_token_id": tiny.EOS, "do_sample": True, "top_k": 1, "repetition_penalty": 1.01}
    Path(folder, "generation_config.json").write_text(json.dumps(own))
    settings = {
        "model.path": folder,
        "algorithm.name": "sft",
        "data.train": {"rows": [{"prompt": x, "completion": "7 8"} for x in "abcd"]},
        "data.chat_template": tiny.TEMPLATE.removeprefix("<s> ").replace("</s>", "<end>"),
        "data.system_prompt": "o p",
        "train": {"steps": 20, "lr": 1e-2, "rows_per_step": 4},
        "run.dir": str(tmp_path / "sft"),
    }
    run = hybridrl.train(hybridrl.Recipe.load(settings, IN_PROCESS, more))
    assert main(["export", str(run)]) == 0
    trained = rollouts(run, 1)[0]
    for export in (run / "model", run / "exports/000020"):
        found = json.loads((export / "generation_config.json").read_text())
        assert found == own | {"bos_token_id": tiny.BOS, "eos_token_id": [tiny.EOS, 3]}
        assert "at most" not in (export / "TRAINING.md").read_text()
        inputs = transformers.AutoTokenizer.from_pretrained(export).apply_chat_template(
            trained["prompt"][-1:], add_generation_prompt=True, return_tensors="pt"
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(export)
        assert model.dtype == dtype
        tokens = model.generate(inputs["input_ids"], max_new_tokens=8)
        assert tokens.tolist() == [trained["tokens"]]
    sampled = rollouts(train(str(run / "model"), tmp_path, {"train.steps": 1}), 1)
    assert any(each["tokens"][-1] == 3 for each in sampled)
    assert not any(3 in x["tokens"][x["loss_mask"].index(1) : -1] for x in sampled)
