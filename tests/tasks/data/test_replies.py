"""Rows for SFT, DPO and reward models: their layouts, and which of them are left out."""

import json
import re

import datasets
import pytest

from hybridrl.cli import main
from hybridrl.core.batch import Batch
from hybridrl.core.config.data import DataSettings
from hybridrl.core.episode import Episode
from hybridrl.core.errors import InputError
from hybridrl.outputs.monitoring.rollout_log import lines_of
from hybridrl.tasks.data import ReplyRules, load_prompts, understand_sources
from tests import tiny
from tests.tasks.data.sources import FORMATS, saved


def speaker(role):
    return lambda content, **more: {"role": role, "content": content, **more}


system, user, said, tool = map(speaker, ("system", "user", "assistant", "tool"))
CHAT = [user("a"), said("b"), user("c")]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}
OPENAI_CALL = {"type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
HH = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"
WORKED = "2 and 2 are <<2+2=4>>4.\n#### 4"


def share_gpt(*texts):
    return [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]


DEMONSTRATIONS = {
    "messages": ({"messages": [*CHAT, said("d")]}, CHAT, [said("d")], True),
    "ShareGPT": (
        {"conversations": share_gpt(*"abcd"), "system": "s"},
        [system("s"), *CHAT],
        [said("d")],
        True,
    ),
    "OpenAI": (
        {
            "messages": [
                user("a"),
                said("", tool_calls=[OPENAI_CALL], weight=0),
                tool("1"),
                said("d"),
            ]
        },
        [user("a"), said("", tool_calls=[CALL], weight=0), tool("1")],
        [said("d")],
        True,
    ),
    "a chat that goes on": ({"messages": CHAT}, CHAT[:1], [said("b")], True),
    "a chat as the prompt": ({"prompt": CHAT[:2]}, CHAT[:1], [said("b")], True),
    "a chat beside its parts": (
        {"problem": "a", "solution": "x", "messages": CHAT[:2]},
        CHAT[:1],
        [said("b")],
        True,
    ),
    "texts": ({"prompt": "a", "completion": " b"}, [user("a")], [said(" b")], False),
    "lists": ({"prompt": CHAT, "completion": [said("d")]}, CHAT, [said("d")], False),
    "an opening": ({"prompt": CHAT[:2], "completion": " c"}, CHAT[:2], [said(" c")], False),
    "JSON as a reply": (
        {"prompt": "a", "completion": '{"role": "cook", "content": 1}'},
        [user("a")],
        [said('{"role": "cook", "content": 1}')],
        False,
    ),
    "GSM8K": ({"question": "a", "answer": WORKED}, [user("a")], [said(WORKED)], False),
    "MATH": ({"problem": "a", "answer": 4, "solution": WORKED}, [user("a")], [said(WORKED)], False),
    "a number": ({"question": "a", "answer": 4}, [user("a")], [said("4")], False),
    "Alpaca": (
        {"instruction": "c", "input": "e", "output": "d", "history": [["a", "b"]], "text": "x"},
        [*CHAT[:2], user("c\n\ne")],
        [said("d")],
        False,
    ),
    "reasoning apart": (
        {"Question": "a", "Complex_CoT": "r", "Response": "b"},
        [user("a")],
        [said("b", reasoning_content="r")],
        False,
    ),
    "options": (
        {"question": "a", "choices": ["x", "y"], "answer": 0},
        [user("a\n\nA. x\nB. y")],
        [said("A")],
        False,
    ),
    "a pair": ({"prompt": "a", "chosen": "b", "rejected": "x"}, [user("a")], [said("b")], False),
    "HH": ({"chosen": f"{HH} d", "rejected": f"{HH} e"}, CHAT, [said("d")], True),
}
PAIRS = {
    "lists": {"prompt": CHAT, "chosen": [said("d")], "rejected": [said("e")]},
    "texts after a chat": {"prompt": CHAT, "chosen": "d", "rejected": "e"},
    "implicit": {"chosen": [*CHAT, said("d")], "rejected": [*CHAT, said("e")]},
    "UltraFeedback": {
        "prompt": "a",
        "chosen": [*CHAT, said("d")],
        "rejected": [*CHAT, said("e")],
        "messages": [*CHAT, said("d")],
    },
    "HH": {"chosen": f"{HH} d", "rejected": f"{HH} e"},
    "HH with a prompt": {"prompt": HH, "chosen": " d", "rejected": " e"},
    "Alpaca": {"instruction": "c", "history": [["a", "b"]], "chosen": "d", "rejected": "e"},
    "OpenAI": {
        "input": {"messages": CHAT},
        "preferred_output": [said("d")],
        "non_preferred_output": [said("e")],
    },
    "LlamaFactory": {
        "conversations": share_gpt(*"abc"),
        "chosen": {"from": "gpt", "value": "d"},
        "rejected": {"from": "gpt", "value": "e"},
    },
}


def read(source, objective, **keys):
    settings, rules = DataSettings(train=source, **keys), ReplyRules(objective, None, None, False)
    ((_, rows),) = understand_sources(settings, replies=rules)
    return [(x.messages, *row.dialogue.replies, row.dialogue.whole_chat) for x, row in rows]


def in_every_form(rows, folder):
    return [
        rows,
        datasets.Dataset.from_list(rows),
        *(saved(rows, folder / f"a.{x}") for x in FORMATS),
    ]


def load(objective="sft", row_tokens=None, generates=False, eval_tokens=None, **keys):
    rules = ReplyRules(objective, row_tokens, keys.get("max_prompt_tokens"), generates)
    settings = DataSettings(shuffle=False, **keys)
    return load_prompts(settings, tiny.tokenizer(), 0, max_eval_tokens=eval_tokens, replies=rules)


def spelt(reply):
    """Write a reply's tokens, with those that are trained in upper case."""
    words = [tiny.WORDS[token] for token in reply.tokens]
    return " ".join(x.upper() if on else x for x, on in zip(words, reply.loss_mask, strict=True))


def completions(count):
    return [{"prompt": f"a {' '.join(str(n))}", "completion": "b"} for n in range(count)]


@pytest.mark.parametrize("layout", DEMONSTRATIONS)
def test_demonstrations_are_read_alike_in_every_form(layout, tmp_path):
    row, *expected = DEMONSTRATIONS[layout]
    for source in in_every_form([row], tmp_path):
        assert read(source, "sft") == [tuple(expected)], source


@pytest.mark.parametrize("layout", PAIRS)
def test_pairs_are_read_alike_in_every_form(layout, tmp_path):
    for source in in_every_form([PAIRS[layout]], tmp_path):
        assert read(source, "dpo") == [(CHAT, [said("d")], [said("e")], False)], source


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [("It is blue.", "It is green.", "It is"), ("It is blue.", "It is black.", "It is bl")],
)
def test_two_texts_share_their_start_as_the_prompt(chosen, rejected, prompt):
    sides = ([said(text.removeprefix(prompt))] for text in (chosen, rejected))
    rows = [{"chosen": chosen, "rejected": rejected}]
    assert read(rows, "dpo") == [([user(prompt)], *sides, False)]


def test_columns_are_mapped_and_the_prompt_is_dressed_once():
    keys = {"system_prompt": "s", "prompt_template": "{prompt}?"}
    rows, asked = [{"task": "a", "good": "b", "bad": "c"}], [system("s"), user("a?")]
    columns = {"prompt": "task", "chosen": "good", "rejected": "bad"}
    assert read(rows, "dpo", columns=columns, **keys) == [(asked, [said("b")], [said("c")], False)]
    columns = {"prompt": "task", "completion": "bad"}
    assert read(rows, "sft", columns=columns, **keys) == [(asked, [said("c")], False)]


def test_a_bare_answer_does_not_stand_in_for_a_solution_that_others_have(caplog):
    rows = [{"problem": "a", "answer": 4, "solution": text} for text in (WORKED, "")]
    assert len(read(rows, "sft")) == 1
    assert "1 of 2 rows of rows have an empty reply" in caplog.text


def test_a_completion_that_is_labelled_bad_is_trained_only_on_request(tmp_path):
    rows = [{"prompt": "a", "completion": x, "label": x == "b"} for x in "bc"]
    for source in in_every_form(rows, tmp_path):
        with pytest.raises(InputError, match=r"data\.columns\.reward=label data\.min_reward=1"):
            read(source, "sft")
        good = read(source, "sft", columns={"reward": "label"}, min_reward=1)
        assert [x[1] for x in good] == [[said("b")]]
        assert len(read(source, "sft", hide=["label"])) == 2


def test_a_reply_that_brings_its_end_token_trains_it_once():
    rows = [{"prompt": "a", "completion": x} for x in ("b", "b </s>")]
    plain, ended = (spelt(load(train=[x]).train[0].replies[0]) for x in rows)
    assert plain == ended and plain.endswith(" B </S>")


def test_a_chat_trains_every_turn_and_a_completion_only_itself():
    rows = [{"messages": [*CHAT, said("d")]}, {"prompt": CHAT, "completion": "d"}]
    prompts = load(train=rows)
    assert [spelt(*prompts.train[n].replies) for n in (0, 1)] == [
        "<s> user a </s> assistant B </S> user c </s> assistant D </S>",
        "<s> user a </s> assistant b </s> user c </s> assistant D </S>",
    ]
    assert (prompts.longest_row, prompts.end_tokens) == (13, {tiny.EOS})


@pytest.mark.parametrize("row", [{"question": "a", "answer": WORKED}, {"messages": CHAT[:2]}])
def test_the_prompt_and_the_answer_are_those_of_an_rl_run(row):
    ours = load(train=[row]).train[0]
    theirs = load_prompts(DataSettings(train=[row]), tiny.tokenizer(), 0).train[0]
    assert (ours.messages, ours.tokens, ours.answer) == (
        theirs.messages,
        theirs.tokens,
        theirs.answer,
    )


def test_a_pair_that_parts_early_trains_only_its_last_turns():
    row = {"chosen": [*CHAT, said("d")], "rejected": [user("a"), said("e")]}
    assert list(map(spelt, load("dpo", train=[row]).train[0].replies)) == [
        "<s> user a </s> assistant b </s> user c </s> assistant D </S>",
        "<s> user a </s> assistant E </S>",
    ]
    assert list(map(spelt, load("reward_model", train=[row]).train[0].replies)) == [
        "<s> user a </s> assistant b </s> user c </s> assistant d </s> </S>",
        "<s> user a </s> assistant e </s> </S>",
    ]


def test_long_rows_are_dropped_aloud_and_never_cut(caplog):
    rows = [{"prompt": "a", "completion": "b " * count} for count in (2, 3, 2_000_000)]
    prompts = load(train=rows, row_tokens=8)
    assert (prompts.train.epoch_size, prompts.longest_row) == (1, 8)
    assert "2 of 3 rows of rows are longer than data.max_row_tokens=8" in caplog.text
    assert "row 2, row 3" in caplog.text
    assert prompts.train.fingerprint != load(train=rows[:2], row_tokens=9).train.fingerprint


def test_a_few_rows_that_teach_nothing_are_dropped_aloud(caplog):
    pairs = [{"prompt": "a", "chosen": "b", "rejected": text} for text in ("b", "b ", " ", "c")]
    assert load("dpo", train=pairs).train.epoch_size == 1
    odd = [{"messages": [user("a")]}, {"messages": [user(""), said("b")]}]
    assert load(train=completions(18) + odd).train.epoch_size == 18
    for flaw in ("equal sides", "an empty reply", "no reply", "an empty prompt"):
        assert f"rows of rows have {flaw}" in caplog.text


@pytest.mark.parametrize(
    ("rows", "keys", "mend"),
    [
        ([{"messages": [user("a")]}], {}, "data.columns.completion=NAME"),
        ([{"prompt": "a"}, *completions(2)], {}, "1 of 3 rows of rows have no reply"),
        ([{"text": "a b"}], {}, "prompt and completion"),
        ([{"prompt": "a", "completion": ""}], {}, "empty reply"),
        ([{"messages": [user("a"), said("b", weight=0)]}], {}, "`weight`"),
        (completions(2), {"row_tokens": 7}, "data.max_row_tokens=7"),
        (completions(2), {"max_prompt_tokens": 5}, "data.max_prompt_tokens"),
        (completions(2), {"objective": "dpo"}, "chosen and rejected"),
        ([{"chosen": "a", "rejected": "b"}], {"objective": "dpo"}, "data.columns.prompt=NAME"),
        (completions(2), {"min_reward": 1}, "needs the column 'reward'"),
        ([completions(1)[0] | {"reward": 0}], {"min_reward": 1}, "min_reward=1: .*\nLower it"),
        ([completions(1)[0] | {"reward": "good"}], {"min_reward": 1}, "'good' is no number"),
        (completions(2), {"eval": [{"prompt": "c"}]}, "name a `reward`"),
    ],
)
def test_data_that_cannot_be_trained_on_is_refused_with_the_mend(rows, keys, mend):
    with pytest.raises(InputError, match=mend):
        load(train=rows, **keys)


def test_only_a_set_that_is_sampled_from_needs_room_and_may_lack_replies(caplog):
    rows = [{"prompt": "c " * 9, "completion": "b"}, {"prompt": "d", "completion": "b " * 20}]
    keys = {"train": completions(1), "row_tokens": 20, "eval_tokens": 6}
    prompts = load(eval=rows, **keys)
    assert (len(prompts.eval["rows"]), prompts.too_long, prompts.longest_row) == (
        1,
        {"rows": 0},
        15,
    )
    assert "wrong" not in caplog.text and "no answer" not in caplog.text
    prompts = load(eval=[*rows, {"prompt": "e"}], generates=True, **keys)
    assert [x.replies for x in prompts.eval["rows"]] == [(), ()]
    assert prompts.too_long == {"rows": 1}


def test_one_prompts_pairs_are_held_out_together_and_as_in_an_rl_run():
    prompts = [row["prompt"] for row in completions(20)]
    rows = [
        {"chosen": [user(x), said(y)], "rejected": [user(x), said("d")]}
        for x in prompts
        for y in "bc"
    ]
    ours = load("dpo", train=rows, eval_fraction=0.25)
    settings = DataSettings(train=[{"prompt": x} for x in prompts], eval_fraction=0.25)
    theirs = load_prompts(settings, tiny.tokenizer(), 0).eval["held_out"]
    assert [x.messages for x in ours.eval["held_out"]] == [x.messages for x in theirs for _ in "bc"]
    assert ours.train.epoch_size == 30


def logged(words, **more):
    """Make a line of a rollout log. The words in upper case were sampled."""
    tokens = [tiny.WORDS.index(word.lower()) for word in words.split()]
    mask = [int(word.isupper()) for word in words.split()]
    line = {"group": 0, "reward": 1.0, "finish_reason": "stop", "prompt": [user("a")], "turns": []}
    return line | {"response": "b", "tokens": tokens, "loss_mask": mask} | more


def test_logged_responses_are_filtered_and_their_prompts_are_not_dressed_again(tmp_path, caplog):
    line = logged("<s> user a </s> assistant B </S>")
    others = [{"reward": 0.5}, {"reward": None}, {"finish_reason": "length"}]
    others += [{"context": {"episode_failed": True}}]
    saved([line, *(line | each for each in others)], tmp_path / "000001.jsonl")
    stream = load(train=tmp_path, min_reward=1, prompt_template="c {prompt}").train
    assert (stream.epoch_size, spelt(*stream[0].replies)) == (1, "<s> user a </s> assistant B </S>")
    for counted in ("2 of 5 .* no reward of at least", "1 of 5 .* cut off", "1 of 5 .* failed"):
        assert re.search(counted, caplog.text)
    assert stream.fingerprint != load(train=tmp_path, min_reward=0.5).train.fingerprint


def test_logged_reasoning_that_the_prompt_had_opened_stays_reasoning():
    line = logged("a B", response="r</think>\n\nb", context={"opens_reasoning": True})
    assert read([line], "sft") == [([user("a")], [said("b", reasoning_content="r")], False)]


def test_a_forked_episode_is_one_row_of_its_logged_tokens(tmp_path):
    episode = Episode.of([1, 4, 6], prompt=[user("a")], turns=[said("e")], response="e", reward=1.0)
    episode.add_sampled([7, 2], [0, 0], 0)
    episode.add_observed([8], after=1)
    episode.add_sampled([10, 2], [0, 0], 0)
    lines = list(lines_of(Batch.of([episode, episode])))
    (path := tmp_path / "000001.jsonl").write_text("".join(lines))
    prompts = load(train=path)
    (reply,) = prompts.train[0].replies
    assert (prompts.train.epoch_size, prompts.longest_row) == (2, 5)
    for name in ("tokens", "loss_mask", "parents"):
        assert getattr(reply, name).tolist() == getattr(episode, name).tolist()
    other, rules = (
        tiny.tokenizer([*tiny.WORDS[:6], *tiny.WORDS[:5:-1]]),
        ReplyRules("sft", 9, 9, False),
    )
    with pytest.raises(InputError, match="another vocabulary"):
        load_prompts(DataSettings(train=path), other, 0, replies=rules)
    path.write_text(lines[1])
    with pytest.raises(InputError, match="a branch of its episode is missing"):
        load(train=path)


def test_the_command_shows_the_replies_and_with_a_model_what_is_trained(tmp_path, capsys, caplog):
    rows = [{"prompt": "a", "chosen": text, "rejected": "d"} for text in ("b", "b c", "d")]
    command = ["data", str(saved(rows, tmp_path / "a.csv")), "algorithm.name=dpo"]
    caplog.set_level("INFO", "hybridrl")
    assert main(command) == 0
    shown = capsys.readouterr()
    assert [json.loads(x)["chosen"]["messages"] for x in shown.out.splitlines()] == [
        [said("b")],
        [said("b c")],
    ]
    assert "model.path" in caplog.text
    model = tiny.save_model(tmp_path / "model")
    assert main([*command, f"model.path={model}", "data.max_row_tokens=7"]) == 0
    shown = capsys.readouterr()
    assert json.loads(shown.out)["rejected"]["branches"] == [
        {
            "text": [{"untrained": "<s> user a </s> assistant"}, {"trained": "d </s>"}],
            "tokens": [1, 4, 6, 2, 5, 9, 2],
            "loss_mask": [0, 0, 0, 0, 0, 1, 1],
        }
    ]
    assert "equal sides" in caplog.text and "data.max_row_tokens=7" in caplog.text
