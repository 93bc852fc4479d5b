"""All that a row supplies reaches the model, or is refused or reported."""

import json
import logging

import datasets
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models
from tokenizers.pre_tokenizers import ByteLevel
from transformers import PreTrainedTokenizerFast

from hybridrl.cli import main
from hybridrl.core.config.data import DataSettings
from hybridrl.core.errors import InputError
from hybridrl.tasks.data import load_prompts
from hybridrl.tasks.data.column_report import ColumnReport
from hybridrl.tasks.data.messages import continued
from tests.tasks.data.sources import FORMATS, prompts_of, saved

TURN = (
    "<|im_start|>{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %};"
)
END = "{{ '<|im_start|>assistant:' if add_generation_prompt }}{{ '<think>' if enable_thinking }}"
ONLY_KNOWN_ROLES = (
    "{{ tools | tojson if tools }}{% for m in messages if m.role != 'developer' %}"
    + TURN
    + "{% endfor %}"
    + END
)
LOOK = {
    "name": "look",
    "parameters": {"type": "object", "properties": {"town": {"type": "string"}}},
}
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"x": {"type": "number"}}}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def called(arguments):
    return said(
        "assistant", "", tool_calls=[{"function": {"name": "look", "arguments": arguments}}]
    )


@pytest.fixture(scope="module")
def rendered():
    inner = Tokenizer(models.BPE({x: n for n, x in enumerate(sorted(ByteLevel.alphabet()))}, []))
    inner.pre_tokenizer, inner.decoder = ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner)

    def render(source, first_rules=False, **keys):
        settings = DataSettings(
            train=source, shuffle=False, **{"chat_template": ONLY_KNOWN_ROLES} | keys
        )
        stream = load_prompts(settings, tokenizer, 0, first_rules=first_rules).train
        texts = (tokenizer.decode(stream[n].tokens) for n in range(stream.epoch_size))
        return [x.replace("<|im_start|>", "").removesuffix("assistant:") for x in texts]

    return render


ASKED, SEEN = said("user", "q"), said("tool", "wet")
USED = 'user:q;assistant:{"name": "look", "arguments": {"town": "Bree"}};tool:wet;'
CALL = '{"name": "look", "arguments": {"town": "Bree"}}'
ROWS = [
    ({"prompt": [said("developer", "In Welsh."), ASKED]}, "system:In Welsh.;user:q;"),
    ({"prompt": [ASKED, called('{"town": "Bree"}'), SEEN]}, USED),
    ({"prompt": [ASKED, called({"town": "Bree"}), SEEN]}, USED),
    (
        {
            "conversations": [
                {"from": x, "value": y}
                for x, y in [("human", "q"), ("function_call", CALL), ("observation", "wet")]
            ]
        },
        USED,
    ),
    ({"messages": [said("user", [{"type": "text", "value": "q"}])]}, "user:q;"),
    ({"responses_create_params": {"input": [ASKED]}}, "user:q;"),
    (
        {"text": "q", "test_list": ["assert f()", "assert f(1)"]},
        "user:q\n\nYour code should pass this test:\nassert f();",
    ),
    ({"text": "Write f(x).", "test_list": ["assert f(1)"]}, "user:Write f(x).;"),
    ({"premise": "It rains.", "question": "q"}, "user:It rains.\n\nq;"),
    ({"story": "It rains.", "question": "q"}, "user:It rains.\n\nq;"),
    ({"context": ["Wet.", "Cold."], "question": "q"}, "user:Wet.\n\nCold.\n\nq;"),
    ({"context": {"answer": ["yes"]}, "question": "q"}, "user:q;"),
    (
        {"context": {"title": ["Bree"], "sentences": [["Wet.", " Cold."]]}, "question": "q"},
        "user:Bree: Wet. Cold.\n\nq;",
    ),
    ({"instruction": "q", "history": [["a", "b"]]}, "user:a;assistant:b;user:q;"),
    ({"prompt": "Answer briefly.", "question": "q"}, "user:Answer briefly.\n\nq;"),
    ({"prompt": "Answer: q", "question": "q"}, "user:Answer: q;"),
    ({"Body": "Ann has 3.", "Question": "q"}, "user:Ann has 3.\n\nq;"),
    ({"question": "q", "starter_code": "def f():"}, "user:q\n\ndef f():;"),
    ({"context": "It rains.", "question": "q"}, "user:It rains.\n\nq;"),
    (
        {"prompt": "q", "chat_template_kwargs": {"enable_thinking": True}},
        "user:q;assistant:<think>",
    ),
    (
        {"prompt": "q", "tools": [LOOK]},
        json.dumps([{"type": "function", "function": LOOK}]) + "user:q;",
    ),
    ({"prompt": [ASKED, said("assistant", "Step by step.")]}, "user:q;assistant:Step by step."),
    ({"prompt": [ASKED, said("assistant", "So #### 5")]}, "user:q;"),
    ({"prompt": "<|im_start|>user:q;<|im_start|>assistant:"}, "user:q;"),
    ({"prompt": "q", "image": "python:3.12", "images": []}, "user:q;"),
]


@pytest.mark.parametrize(("row", "text"), ROWS)
def test_a_row_is_put_to_the_model_whole(rendered, row, text):
    assert rendered([row]) == [text]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{% for m in messages if m.role != 'system' %}{{ m.content }};{% endfor %}", "s\n\nq;"),
        (
            "{% for m in messages %}{% for x in m.content %}{{ x.text }}{% endfor %};{% endfor %}",
            "s;q;",
        ),
    ],
)
def test_messages_take_a_form_that_the_template_shows(rendered, template, text):
    assert rendered([{"system": "s", "prompt": "q"}], chat_template=template) == [text]


def test_a_message_that_no_form_gets_through_the_template_is_refused(rendered):
    rows = [{"prompt": [said("user", "first"), said("assistant", "second"), ASKED]}]
    with pytest.raises(InputError, match="row 1: the chat template leaves out message 1"):
        rendered(rows, chat_template="{{ messages[-1].content }}")


def test_tools_are_described_where_the_template_has_no_place_for_them(rendered):
    assert (
        json.dumps(LOOK) in rendered([{"prompt": "q", "tools": [LOOK]}], chat_template="plain")[0]
    )


def test_an_opening_is_no_answer_and_the_response_goes_on_from_it(rendered, load):
    rows = [{"prompt": [ASKED, said("assistant", "<think>First,")]}, {"prompt": "q"}]
    prompt = load(train=rows, shuffle=False).train[0]
    assert (prompt.answer, prompt.opens_reasoning) == (None, True)
    whole = continued(prompt.messages, [said("assistant", " add.")])
    assert whole == [ASKED, said("assistant", "<think>First, add.")]
    keys = {"continue_final_message": True, "add_generation_prompt": False}
    assert rendered(rows, chat_template_args=keys) == ["user:q;assistant:<think>First,", "user:q;"]


@pytest.mark.parametrize("cells", [{"img": ["one.png"]}, {"image_1": {"path": "a.jpg"}}])
def test_a_picture_in_another_column_is_refused_unless_it_is_hidden(rendered, cells):
    with pytest.raises(InputError, match=r"row 1, column 'im.*data\.hide=im"):
        rendered([{"prompt": "q", **cells}])
    assert rendered([{"prompt": "q", **cells}], hide=list(cells)) == ["user:q;"]


def test_a_column_that_is_named_as_the_answer_stays_out_of_the_prompt(rendered):
    assert rendered([{"question": "q", "body": "7"}], columns={"answer": "body"}) == ["user:q;"]


def test_an_argument_that_the_template_lacks_is_named(rendered, caplog):
    with pytest.raises(InputError, match="Did you mean enable_thinking"):
        rendered([{"prompt": "q"}], chat_template_args={"enable_thinkng": False})
    rendered([{"prompt": "q", "chat_template_kwargs": {"effort": "low"}}])
    assert "no variable 'effort'" in caplog.text


def test_the_same_rows_give_the_same_tokens_from_every_format(rendered, tmp_path):
    rows = [
        {"prompt": [ASKED, called({"town": "Brée", "days": 2}), SEEN], "tools": [LOOK], "x": 2.0},
        {"prompt": [ASKED, called({"days": 0.5, "by": "air"}), SEEN], "tools": [ADD, LOOK]},
        {"prompt": [ASKED], "choices": ["0", "it's"], "answer": 0, "x": 0.25, "y": {"b": 1}},
        {"prompt": [ASKED], "chat_template_kwargs": {"enable_thinking": True}, "y": {"a": ["é"]}},
    ]
    rows = [{"x": None, "y": None} | row for row in rows]
    template = {"prompt_template": "{prompt} {x} {y}"}
    expected = rendered(rows, **template)
    assert expected[2] == 'user:q\n\nA. 0\nB. it\'s 0.25 {"b": 1};'
    files = [saved(rows, tmp_path / f"a.{suffix}") for suffix in FORMATS]
    table = datasets.Dataset.from_parquet(str(tmp_path / "a.parquet"), cache_dir=tmp_path / "cache")
    for source in (*files, table):
        assert rendered(source, **template) == expected, source


def test_what_became_of_each_column_is_said(tmp_path, caplog):
    row = {"Question": "q", "choices": ["a", "b"], "answer": 1, "id": 7, "level": 3, "note": "n"}
    used = "Question (prompt); choices (options, added to the prompt); answer (answer); id (id); "
    assert main(["data", str(saved([row], tmp_path / "exam.jsonl"))]) == 0
    assert f"Columns of exam: {used}level, note (for rewards only)." in caplog.text
    column_report = ColumnReport(lambda prompt: {"mine": ["response", "level"]})
    column_report.add(*prompts_of([row]))
    with caplog.at_level(logging.INFO, "hybridrl"):
        column_report.log()
    assert f"{used}level (given to mine); note (not used)." in caplog.text


def test_a_run_under_the_first_rules_keeps_its_prompts_and_is_told(rendered, caplog):
    rows = [
        {"question": "q", "answer": 1},
        {"question": "q", "context": "c", "choices": ["a", "b"], "answer": 2, "target": "x"},
        {"prompt": [said("developer", "d"), ASKED, said("assistant", "So")], "tools": [LOOK]},
        {"prompt": "p", "question": "q", "images": ["a.png"], "history": [["a", "b"]]},
        {"prompt": [ASKED, called("{}"), SEEN]},
    ]
    texts = rendered(rows, first_rules=True, chat_template_args={"enable_thinkng": True})
    twice = 'user:q;assistant:{"name": "look", "arguments": "{}"};tool:wet;'
    assert texts == [*["user:q;"] * 3, "user:p;", twice]
    assert caplog.text.count("a new run would") == 1 and "row 2: a new run would" in caplog.text


def test_a_run_under_the_first_rules_keeps_its_fingerprint(tokenizer, tmp_path):
    """The first release gave this value. Today's prompts for these rows would be too long."""
    rows = [
        {
            "prompt": f"q{n % 5}",
            "question": f"q{n + 50}",
            "choices": ["a", "b"],
            "answer": 1 + n % 2,
            "x": x,
        }
        for n, x in enumerate(np.linspace(0.1, 1, 10, dtype=np.float32))
    ]
    sources = [rows, saved(rows, tmp_path / "a.parquet")]
    settings = DataSettings(train=sources, max_prompt_tokens=4, eval_fraction=0.4)
    prompts = load_prompts(settings, tokenizer, 3, first_rules=True)
    assert prompts.train.fingerprint == "1:a2ab35a9434f719ad4093ce233cf5f27"
