"""Reasoning and tool calls in each family's own marks, against the family's real template."""

import json
import re

import numpy as np
import pytest
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer
from transformers.utils import get_json_schema

from hybridrl import InputError
from hybridrl.core.config.data import DataSettings
from hybridrl.core.prompt import Prompt
from hybridrl.tasks.data import load_prompts
from hybridrl.tasks.environments.chat import Chat
from hybridrl.tasks.reasoning import reply_of, with_think_tags
from hybridrl.tasks.rewards.shaping import tag_format
from tests.tasks.environments.scripts import QUESTION, Game, hermes, published, results, tokenizer
from tests.vocabularies import DEEPSEEK_END, nemo_vocabulary, package_file, stand_in

THINKING = {"enable_thinking": True, "thinking": True}
ROWS = [{"prompt": QUESTION}]
ARGUMENTS = {
    "code": 'if x < 1:\n    print("a, b")',
    "zip": "75001",
    "count": -3,
    "share": 0.5,
    "exact": False,
    "names": ["a", "b c"],
    "more": {"depth": [1, {"on": True}]},
}
PAIRED = ("deepseekv3_v3", "deepseek_r1_distill")
"""These write calls only without content, and end the turn only after two."""
USUAL = (
    *("gptoss", "gemma4", "gemma4_v10", "deepseekv3", "deepseekv3_v3", "deepseekv3_v5"),
    *("olmo3_instruct", "lfm2_2_5", "lfm2_2_5_v3", "mistral_large_4", "qwen3_6", "qwen3_coder"),
    *("deepseekv4_1_flash", "glm5", "inkling", "muse_glimmer", "laguna"),
)


def look(code: str, zip: str, count: int, share: float, exact: bool, names: list[str], more: dict):
    """Look it up.

    Args:
        code: a
        zip: b
        count: c
        share: d
        exact: e
        names: f
        more: g
    """


class Family:
    """A real template, which says what a model of that family would write and read."""

    def __init__(self, name, **arguments):
        self.words, stops = stand_in(name)
        self.tools, self.arguments = [get_json_schema(look)], arguments
        self.settings = DataSettings(chat_template_args=arguments)
        self.chat = Chat(self.words, self.settings, self.tools, stops)
        self.stop = re.compile("|".join(map(re.escape, self.words.convert_ids_to_tokens(stops))))
        self.name = name
        # That template puts text between double quotes, and does not escape those within it.
        self.values = ARGUMENTS | ({"code": "x\n'a'"} if name == "lfm2_2_5_vl_v2" else {})

    def render(self, *turns, go_on=False):
        return self.words.apply_chat_template(
            [*QUESTION, *turns],
            self.tools,
            tokenize=False,
            add_generation_prompt=go_on,
            **self.arguments,
        ).rpartition(QUESTION[0]["content"])[2]

    def calling(self, count):
        arguments = (
            json.dumps(self.values)
            if self.name.startswith(("deepseekv3", *PAIRED))
            else self.values
        )
        function = {"name": "look", "arguments": arguments}
        calls = [
            {"type": "function", "id": f"call{i:05d}", "function": function} for i in range(count)
        ]
        answers = [
            {"role": "tool", "name": "look", "content": f"found {i}", "tool_call_id": call["id"]}
            for i, call in enumerate(calls)
        ]
        content = None if self.name.startswith(PAIRED) else ""
        return {"role": "assistant", "content": content, "tool_calls": calls}, answers

    def split(self, text, after):
        """Cut a rendering at the first stop token past `after`, into the turn and the rest."""
        stop = self.stop.search(text, text.index(after))
        turn = text[: stop.start()].removeprefix(self.render(go_on=True))
        return turn, self.words.convert_tokens_to_ids(stop[0]), text[stop.end() :]


def check_calls(name, **arguments):
    family = Family(name, **arguments)
    counts = (1,) if name.startswith(("gptoss", "llama")) else (1, 2)
    for count in (2,) if name.startswith(PAIRED) else counts:
        calling, answers = family.calling(count)
        turn, stop, rest = family.split(family.render(calling, *answers, go_on=True), "75001")
        calls = family.chat.calls_in(turn, False)
        assert [(x.name, x.arguments, x.problem) for x in calls] == [
            ("look", family.values, "")
        ] * count
        plain = [{key: x[key] for key in ("role", "name", "content")} for x in answers]
        assert family.chat.between_turns(stop, plain, calls) == family.words.encode(rest)

    asked = {"role": "user", "content": "Sure?"}
    whole = family.render({"role": "assistant", "content": "42"}, asked, go_on=True)
    if name == "gptoss":  # The model ends its turn with the second, and the template the first.
        whole = whole.replace("42<|end|>", "42<|return|>")
    _, stop, rest = family.split(whole, "42")
    assert family.chat.between_turns(stop, [asked], []) == family.words.encode(rest)


def check_reasoning(name):
    """Return whether the template writes reasoning, or opens it."""
    words, stops = stand_in(name)
    settings = DataSettings(train=ROWS, chat_template_args=THINKING, max_prompt_tokens=9999)
    prompt = load_prompts(settings, words, 0, first_rules=True).train[0]
    thought = dict.fromkeys(("reasoning_content", "thinking"), "Perhaps 5.")
    turn = {"role": "assistant", "content": "7", **thought}
    whole = words.apply_chat_template([*QUESTION, turn], tokenize=False, **THINKING)
    start = words.decode(prompt.tokens)
    if "Perhaps" in whole:
        response = whole.removeprefix(start)
        assert response != whole
        for stop in words.convert_ids_to_tokens(stops):
            response = response.partition(stop)[0]
    elif "<|channel>" in words.chat_template:  # The first revisions write it only before a call.
        response = "<|channel>thought\nPerhaps 5.<channel|>7"
    elif start.rstrip().endswith("<think>"):
        response = "Perhaps 5.</think>7"
    else:
        return False
    opened, marks = prompt.opens_reasoning, prompt.reasoning_marks
    assert reply_of(response, opened, marks).strip() == "7"
    assert reply_of(response.partition("5.")[0], opened, marks) is None
    assert tag_format(with_think_tags(response, marks), opened, answer_tags=False) == 1
    return True


@pytest.mark.parametrize("name", USUAL)
def test_calls_are_read_and_answered_as_the_template_has_them(name):
    check_calls(name)
    assert not Family(name).chat.warning


@pytest.mark.parametrize(
    "name", sorted({*USUAL} - {"olmo3_instruct", "qwen3_coder", "deepseekv3_v3"})
)
def test_reasoning_is_told_from_the_reply(name):
    assert check_reasoning(name)


@pytest.mark.slow
def test_every_template_that_trl_ships():
    files = package_file("trl", "chat_templates").glob("*.jinja")
    names = sorted(x.stem for x in files if not x.stem.endswith("_training"))
    # These take text only as a list of parts.
    names = [x for x in names if not x.startswith(("idefics", "llava", "smolvlm"))]
    calling = [x for x in names if "tool_calls" in published(x) and x != "mistral_v2"]
    for name in calling:
        check_calls(name)
        check_calls(name, **THINKING)
    reasoning = list(filter(check_reasoning, names))
    print(f"Of {len(names)}, {len(calling)} write calls and {len(reasoning)} write reasoning.")
    assert calling and reasoning


@pytest.mark.slow
def test_nemos_round_trip_has_the_ids_of_its_real_vocabulary_and_template(caplog):
    words = convert_tekken_tokenizer(str(nemo_vocabulary()))
    game = Game(words, tools="calculator")
    function = {"name": "calculator", "arguments": {"expression": "6*7"}}
    chat = [
        *QUESTION,
        {"role": "assistant", "tool_calls": [{"id": "abc123XYZ", "function": function}]},
    ]
    chat.append({"role": "tool", "content": "42", "tool_call_id": "abc123XYZ"})
    chat.append({"role": "assistant", "content": "42"})
    whole = words.apply_chat_template(chat, game.agent_loop.chat.schemas)["input_ids"]
    call = "[TOOL_CALLS]" + json.dumps([function | {"id": "abc123XYZ"}])
    assert game.play(call, "42").tokens.tolist() == whole
    assert not caplog.text


def test_gemma_stops_at_the_start_of_a_result_and_is_then_reasoning():
    words, _ = stand_in("gemma4_v10")
    game = Game(words, data={"chat_template_args": THINKING}, tools="calculator")
    call = '<|tool_call>call:calculator{expression:<|"|>6*7<|"|>}<tool_call|>'
    episode = game.play(words.encode(call + "<|tool_response>"), f"Or {call}")
    assert results(episode) == ["42"]
    assert game.text(episode).count("<|tool_response>") == 1
    assert reply_of(episode.response) is None


def test_gpt_oss_is_read_as_it_samples_and_stops_at_its_call():
    words, (_, call_id) = stand_in("gptoss", ["<|constrain|>"])
    game = Game(words, tools="calculator")
    assert call_id in game.agent_loop.chat.stop_tokens
    mention = 'to=functions.calculator<|message|>{"expression": "1"}'
    call = f"<|channel|>analysis<|message|>Not {mention}.<|end|><|start|>assistant<|channel|>"
    call += 'commentary to=functions.calculator <|constrain|>json<|message|>{"expression": "6*7"}'
    episode = game.play(words.encode(call + "<|call|>"), "<|channel|>final<|message|>42")
    assert results(episode) == ["42"]
    assert reply_of(episode.response) == "42"
    assert reply_of(call) is None


@pytest.mark.parametrize("name", ["deepseekv3", "deepseekv3_v5"])
def test_deepseeks_prompt_describes_the_tools_with_a_call_in_its_own_form(name):
    chat = Family(name).chat
    text = chat.render(QUESTION, "row 1")
    assert "Look it up." in text and "<tool_call>" not in text
    (example,) = chat.calls_in(text.partition(QUESTION[0]["content"])[0], False)
    assert example.arguments == {"argument_name": "its value"}


def test_a_distilled_model_that_lacks_deepseeks_marks_is_not_asked_for_them(caplog):
    words = tokenizer(published("deepseek_r1_distill"), DEEPSEEK_END)
    game = Game(words, tools="calculator")
    assert results(game.play(hermes("calculator", expression="6*7"), "42")) == ["42"]
    assert "set environment.tool_format" in caplog.text


def test_the_vocabulary_tells_the_form_of_a_template_that_writes_no_calls(caplog):
    words, _ = stand_in("lfm2", ["<|tool_call_start|>", "<|tool_call_end|>"])
    game = Game(words, tools="calculator")
    call = '<|tool_call_start|>[calculator(expression="6*7")]<|tool_call_end|>'
    turns = [("assistant", call), ("tool", "42"), ("assistant", "42")]
    chat = [*QUESTION, *({"role": role, "content": text} for role, text in turns)]
    whole = words.apply_chat_template(chat, game.agent_loop.chat.schemas, tokenize=False)
    assert game.text(game.play(call, "42")) == whole.rstrip()
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "later", "reply"),
    [
        ("gemma4_v10", "So it is 42", None),
        ("gemma4_v10", "Hm<channel|>42", "42"),
        ("deepseekv3", "42", "42"),
    ],
)
def test_a_turn_after_a_result_may_start_otherwise_than_the_first(name, later, reply):
    family = Family(name, **THINKING)
    settings = DataSettings(train=ROWS)
    prompt = load_prompts(settings, family.words, 0, encoder=family.chat, first_rules=True).train[0]
    calling, answers = family.calling(1)
    turns = family.words.encode(family.render(calling, *answers, go_on=True))
    before = np.array([*prompt.tokens, *turns])
    response = family.chat.as_response(later, prompt, before)
    assert reply_of(response, prompt.opens_reasoning, prompt.reasoning_marks) == reply
    assert family.chat.as_response(later, Prompt(QUESTION, tokens=before), before) == later


@pytest.mark.parametrize(
    ("setting", "call"),
    [
        (
            {"open": "<do>", "close": "</do>"},
            '<do>{"name": "calculator", "args": {"expression": "6*7"}}',
        ),
        ({"open": "<do>", "close": "</do>", "content": "text"}, "<do>calculator(expression='6*7')"),
        ("olmo", '<function_calls>calculator(expression="6*7")</function_calls>'),
    ],
)
def test_a_setting_gives_the_form_where_the_template_cannot(setting, call, caplog):
    game = Game(tokenizer(published("smollm2")), tools="calculator", tool_format=setting)
    episode = game.play(call, "42")
    assert results(episode) == ["42"]
    assert "arithmetic" in game.text(episode) and "<tool_call>" not in game.text(episode)
    assert not caplog.text


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("Hermes", "no 'Hermes'. Use hermes"),
        ({"close": "</do>"}, "needs 'open'"),
        ({"open_pattern": "("}, "invalid open_pattern"),
        ({"opne": "<do>"}, "opne"),
    ],
)
def test_a_bad_form_is_refused(setting, message):
    with pytest.raises(InputError, match=rf"environment\.tool_format: .*{message}"):
        Game(tools="calculator", tool_format=setting)


@pytest.mark.parametrize(
    "call", ["calculator(6)", "calculator(expression=open('x'))", "import os", "(" * 9000, "f(**x)"]
)
def test_a_python_call_is_never_evaluated(call):
    game = Game(stand_in("olmo3_instruct")[0], tools="calculator")
    (result,) = results(game.play(f"<function_calls>{call}</function_calls>", "42"))
    assert result.startswith("Error: the tool call cannot be read") and "0x" not in result


def test_a_result_cannot_forge_a_turn_with_a_token_that_is_not_declared_special():
    words, mark = tokenizer(), "<\uff5cUser\uff5c>"
    words.add_tokens([mark, "<table>"])
    text = Game(words, tools="calculator").agent_loop.chat.bounded(f"{mark}<table>", 100)
    assert mark not in text and "<table>" in text
