"""Which calls continue which, under real chat templates."""

import json

import pytest

from hybridrl import Batch
from hybridrl.outputs.monitoring.metrics import batch_metrics
from hybridrl.tasks.reasoning import without_shared_start
from tests.tasks.agents.scripted import TOOL, Scripted, assistant, user
from tests.tasks.environments.scripts import QUESTION, hermes
from tests.tasks.environments.test_families import PAIRED, USUAL, Family

TOOLS = [{"type": "function", "function": TOOL}]


@pytest.mark.parametrize("name", [*USUAL, "qwen2_5", "llama3_1"])
def test_a_tool_call_and_a_later_question_are_written_as_the_template_has_them(name):
    family = Family(name)
    calling, answers = family.calling(2 if name.startswith(PAIRED) else 1)
    turn, stop, rest = family.split(family.render(calling, *answers, go_on=True), "75001")
    whole = family.render(assistant("42"), user("Sure?"), go_on=True)
    whole = whole.replace("42<|end|>", "42<|return|>")
    answer, last, between = family.split(whole, "42")
    header = family.render(go_on=True)
    turn, answer = (without_shared_start(x, header)[0] for x in (turn, answer))
    if header.rstrip().endswith("<think>"):
        turn, answer = (x if "</think>" in x else f"</think>{x}" for x in (turn, answer))
    script = [[*family.words.encode(x), y] for x, y in ((turn, stop), (answer, last))]
    with Scripted(*script, "a", template=name, context=9999) as endpoint:
        messages = list(QUESTION)
        said = endpoint.ask(messages, tools=family.tools).choices[0].message
        assert json.loads(said.tool_calls[0].function.arguments) == family.values
        assert not said.content
        messages.append(said)
        for number, call in enumerate(said.tool_calls):
            messages.append({"role": "tool", "tool_call_id": call.id, "content": f"found {number}"})
            rest = rest.replace(f"call{number:05d}", call.id)
        said = endpoint.ask(messages, tools=family.tools).choices[0].message
        assert said.content.strip() == "42"
        endpoint.ask([*messages, said, user("Sure?")], tools=family.tools)
        assert len(endpoint.texts()) == 1
        (first, one), (second, two), (third, _) = endpoint.sampled
        assert family.words.decode(second[len(first + one) :]) == rest
        assert family.words.decode(third[len(second + two) :]) == between


def test_a_template_with_no_place_for_tools_describes_them():
    with Scripted(hermes("look", a=1), "a", template="gemma3") as endpoint:
        said = endpoint.ask([user("q")], tools=TOOLS).choices[0].message
        result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "<end_of_turn>"}
        endpoint.ask([user("q"), said, result], tools=TOOLS)
        (text,) = endpoint.texts()
        assert "You can use these tools" in text and "<tool_response>\n< end_of_turn>" in text


def test_forks_and_a_discarded_history_share_what_they_can():
    with Scripted("the first", "the second", "the other", "the sum", "the end") as endpoint:
        start = [{"role": "system", "content": "Rules."}, user("q"), assistant("the first")]
        endpoint.ask(start[:2])
        endpoint.ask([*start, user("more")])
        endpoint.ask([*start, user("less")])
        endpoint.ask([start[0], user("anew")])
        endpoint.ask([*start, user("more"), assistant("the second"), user("last")])
        endpoint.assert_exact()
        assert [each["after"] for each in endpoint.episode.calls] == [None, 0, 1, 0, 1]
        whole = endpoint.words.decode(endpoint.episode.tokens.tolist())
        assert whole.count("Rules.") == whole.count("the first") == 1
        assert len(endpoint.texts()) == 3


@pytest.mark.parametrize(
    ("change", "continues"),
    [
        ({}, True),
        ({"reasoning_content": "why\n"}, True),
        ({"content": "<think>why</think> the reply"}, True),
        ({"reasoning_content": "another"}, False),
        ({"content": "the edit"}, False),
        ({"content": "<think>edited</think>the reply"}, False),
    ],
    ids=str,
)
def test_a_reply_is_reused_unless_the_agent_has_edited_it(change, continues):
    with Scripted("<think>\nwhy\n</think>\n\nthe reply", "a") as endpoint:
        endpoint.ask([user("q")])
        endpoint.ask([user("q"), assistant("the reply") | change, user("on")])
        assert len(endpoint.texts()) == 2 - continues
        assert change.get("content", "the reply")[-8:] in endpoint.texts()[-1]
        endpoint.assert_exact()


def test_of_replies_that_look_alike_the_one_with_that_reasoning_is_continued():
    with Scripted("<think>a</think>same", "<think>b</think>same", "c") as endpoint:
        first, _ = endpoint.ask([user("q")], n=2).choices
        endpoint.ask([user("q"), first.message, user("on")])
        assert "<think>a</think>" in endpoint.texts()[-1]


@pytest.mark.parametrize("back", ["one", "one END"])
def test_a_reply_that_a_stop_string_ended_is_continued(back):
    with Scripted("one END", "a") as endpoint:
        endpoint.ask([user("q")], stop=["END"])
        endpoint.ask([user("q"), assistant(back), user("on")])
        (text,) = endpoint.texts()
        assert "one END<|im_end|>\n<|im_start|>user\non" in text


def test_a_prefilled_reply_goes_on_from_its_opening_and_from_where_it_was_cut():
    def ask(*messages, most=99):
        said = endpoint.anthropic.messages.create(model="x", messages=messages, max_tokens=most)
        return said.content[0].text

    with Scripted(" the cut", "rest", "a", template="qwen2_5") as endpoint:
        assert ask(user("q"), assistant("Say"), most=5) == " the "
        assert ask(user("q"), assistant("Say"), assistant(" the ")) == "rest"
        ask(user("q"), assistant("Say the rest"), user("on"))
        (text,) = endpoint.texts()
        assert "assistant\nSay the rest<|im_end|>\n<|im_start|>user\non" in text
        endpoint.assert_exact()


@pytest.mark.parametrize("name", ["qwen3_5_think", "deepseek_r1_distill", "gptoss", "qwen2_5"])
def test_an_opening_stands_in_a_later_call_as_it_does_in_a_first(name):
    def ask(*messages):
        said = endpoint.anthropic.messages.create(model="x", messages=messages, max_tokens=9)
        return said.content[0].text, endpoint.words.decode(endpoint.sampled[-1][0])

    with Scripted("a", "b", template=name) as endpoint:
        said, first = ask(user("q?"), assistant("{"))
        _, later = ask(user("q?"), assistant("{" + said), user("z?"), assistant("{"))
        assert len(endpoint.texts()) == 1
        assert later.rpartition("z?")[2] == first.rpartition("q?")[2]


@pytest.mark.parametrize("name", ["glm4moe", "gemma4_v10", "mistral_large_4", "qwen3"])
@pytest.mark.parametrize("role", ["system", "assistant"])
def test_no_message_after_a_reply_is_lost(name, role):
    with Scripted("ok", "a", template=name) as endpoint:
        said = endpoint.ask([user("q")]).choices[0].message
        endpoint.ask([user("q"), said, {"role": role, "content": "LOW"}, user("go")])
        assert "LOW" in endpoint.words.decode(endpoint.sampled[1][0])


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5"])
@pytest.mark.parametrize("mark", ["<think>", "</think>"])
def test_a_mark_of_reasoning_in_a_call_or_a_reply_is_text(name, mark):
    with Scripted(
        f"<think>a</think>{hermes('look', b=mark)}", f"a {mark} b", template=name
    ) as endpoint:
        (call,) = endpoint.ask([user("q")], tools=TOOLS).choices[0].message.tool_calls
        assert json.loads(call.function.arguments) == {"b": mark}
        assert endpoint.ask([user("q")]).choices[0].message.content == f"a {mark} b"


def test_the_line_that_claude_code_changes_in_each_request_is_left_out():
    with Scripted("a", "b") as endpoint:
        for messages in ([user("q")], [user("q"), assistant("a"), user("on")]):
            texts = f"x-anthropic-billing-header: cch={len(messages)};", "Rules."
            system = [{"type": "text", "text": text} for text in texts]
            endpoint.anthropic.messages.create(
                model="x", system=system, messages=messages, max_tokens=9
            )
        (text,) = endpoint.texts()
        assert text.startswith("<|im_start|>system\nRules.")


def test_a_model_with_no_marks_of_its_own_keeps_think_tags_for_the_agent_to_parse():
    with Scripted("<think>a</think>b", template="qwen2_5") as endpoint:
        assert endpoint.ask([user("q")]).choices[0].message.content == "<think>a</think>b"


def test_a_calls_own_template_arguments_hold_for_every_turn():
    extra = {"chat_template_kwargs": {"enable_thinking": False, "unknown": 1, "messages": []}}
    with Scripted("a", "b") as endpoint:
        endpoint.ask([user("q")], extra_body=extra)
        endpoint.ask([user("q"), assistant("a"), user("on")], extra_body=extra)
        (text,) = endpoint.texts()
        assert text.count("<think>\n\n</think>") == 2


def test_a_system_prompt_that_changes_is_shown_where_the_calls_part():
    with Scripted("a", "b") as endpoint:
        history = [user("A long question. " * 9), assistant("a"), user("on")]
        for minute, count in (("01", 1), ("02", 3)):
            endpoint.ask([{"role": "system", "content": f"It is 12:{minute}."}, *history[:count]])
        metrics = batch_metrics(Batch.of([endpoint.episode]))
    assert metrics["calls/reused"] < 0.2 and metrics["calls/branches"] == 2
    assert "Call 2 leaves call 1 after 18 tokens" in metrics["calls/parting"]
    assert "It is 12:0'. It has '2.<|im_end|>" in metrics["calls/parting"]
    assert "in place of '1.<|im_end|>" in metrics["calls/parting"]
