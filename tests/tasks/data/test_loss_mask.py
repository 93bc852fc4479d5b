"""The loss mask, against marker words, transformers' own prompts and its assistant masks."""

import re

import numpy as np
import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers

from hybridrl import InputError
from hybridrl.core.episode import Episode
from hybridrl.tasks.data.loss_mask import ReplyEncoder
from hybridrl.tasks.data.templates import ChatEncoder
from tests.vocabularies import DEEPSEEK_END, byte_level, package_file, stand_in

THINKING = {"enable_thinking": True, "thinking": True}
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Which."}}}
TOOLS = [
    {"type": "function", "function": {"name": "look", "description": "?", "parameters": PARAMETERS}}
]
USUAL = (
    *("smollm2", "qwen2_5", "qwen3", "qwen3_6", "llama3_1", "gemma3", "gemma4", "gemma4_v10"),
    *("gptoss", "glm4moe", "phi3", "deepseek_r1_distill", "deepseekv3_v5", "mistral_v2"),
)


def user(content):
    return {"role": "user", "content": content}


def said(content, **more):
    return {"role": "assistant", "content": content, **more}


def calling(content="", count=1, **more):
    calls = [
        {
            "type": "function",
            "id": f"call0000{n}",
            "function": {"name": "look", "arguments": {"key": f"Own{7 + n}"}},
        }
        for n in range(count)
    ]
    results = [
        {"role": "tool", "name": "look", "tool_call_id": x["id"], "content": "Other9"}
        for x in calls
    ]
    return [said(content, tool_calls=calls, **more), *results]


def thought(text):
    return dict.fromkeys(("reasoning_content", "reasoning", "thinking"), text)


# The assistant's words are Own1 and so on, and everyone else's Other1.
SYSTEM = {"role": "system", "content": "Other0"}
CHATS = {
    "plain": [SYSTEM, user("Other1"), said("Own1"), user("Other2"), said("Own2")],
    "call": [user("Other1"), *calling(), said("Own1"), user("Other2"), said("Own2")],
    "calls": [user("Other1"), *calling("Own3", 2), said("Own1")],
    "reasoning": [
        *(user("Other1"), said("Own1", **thought("Own2"))),
        *(user("Other2"), said("Own3", **thought("Own4"))),
    ],
    "inline reasoning": [
        *(user("Other1"), said("<think>\nOwn1\n</think>\n\nOwn2")),
        *(user("Other2"), said("<think>\nOwn3\n</think>\n\nOwn4")),
    ],
    "reasoning and call": [
        *(user("Other1"), *calling(**thought("Own1"))),
        said("Own2", **thought("Own3")),
    ],
}


class Row:
    """A chat that is trained whole. `turns` has the text of each context and what follows it."""

    def __init__(self, words, chat, arguments=None, template=None, whole_chat=True, split=-1):
        self.encoder = ChatEncoder(words, template, arguments or {})
        self.replies = ReplyEncoder(self.encoder)
        self.own_args = {"tools": TOOLS} if any("tool_calls" in x for x in chat) else {}
        prompt, reply = chat[:split], chat[split:]
        self.reply = self.replies.trained(prompt, reply, "row 1", self.own_args, whole_chat)
        tree = Episode.of(self.reply.tokens, self.reply.loss_mask, parents=self.reply.parents)
        self.contexts, self.turns = [], []
        for place in np.flatnonzero(tree.loss_mask):
            if not tree.loss_mask[tree.parents[place]] or self.turns[-1][-1] in self.ends:
                self.contexts.append(tree.tokens[tree.path_to(place)[:-1]].tolist())
                self.turns.append([])
            self.turns[-1].append(int(tree.tokens[place]))
        self.texts = [words.decode(each) for each in self.turns]

    @property
    def ends(self):
        return self.replies.end_tokens


def published(words, chat, **arguments):
    """Return transformers' rendering, or None if the template cannot write all of the chat."""
    try:
        text = words.apply_chat_template(chat, tokenize=False, **arguments)
    except Exception:
        return None
    shown = re.findall(r"Other\d|Own[78]", str(chat)) + ["Which."] * bool(arguments.get("tools"))
    return text if all(each in text for each in shown) and "'type': 'text'" not in text else None


def check(name, kind, words, stops):
    chat, arguments = CHATS[kind], THINKING if "reasoning" in kind else {}
    row = Row(words, chat, arguments)
    trained = re.findall(r"Own\d|Other\d|Which", "".join(row.texts))
    assert sorted(trained) == sorted(set(re.findall(r"Own\d", str(chat))))
    assert {each[-1] for each in row.turns} == row.ends <= set(stops)
    assert not any(set(each[:-1]) & set(stops) for each in row.turns)
    places = [n for n, message in enumerate(chat) if message["role"] == "assistant"]
    if kind == "calls" and len(row.turns) > len(places):  # The template takes one call at a time.
        return
    arguments = arguments | row.own_args
    for place, context, text in zip(places, row.contexts, row.texts, strict=True):
        prompt = published(words, chat[:place], add_generation_prompt=True, **arguments)
        # Inline reasoning is moved to a field for a template that would not recognise it.
        if prompt is None or (kind == "inline reasoning" and "<think>\nOwn" not in text):
            continue
        assert context == words.encode(prompt)
        whole = published(words, chat[: place + 1], **arguments) or ""
        if whole.startswith(prompt) and all(x in whole for x in re.findall(r"Own\d", text)):
            # GLM's end is the next role's mark. The other has a header that its prompt lacks.
            assert whole.startswith(prompt + text) or name.startswith(("glm", "diffusion_gemma"))


@pytest.mark.parametrize("name", USUAL)
def test_each_turn_is_trained_once_after_its_own_prompt(name):
    words, stops = stand_in(name)
    for kind in CHATS:
        check(name, kind, words, stops)


@pytest.mark.slow
def test_every_template_that_trl_ships():
    for file in sorted(package_file("trl", "chat_templates").glob("*.jinja")):
        test_each_turn_is_trained_once_after_its_own_prompt(file.stem)


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "llama3_1", "gemma3", "phi3", "qwen3"])
def test_a_chat_that_only_grows_has_the_ids_and_the_mask_of_transformers(name):
    words, _ = stand_in(f"{name}_training")
    chat = [user("Is <|im_end|> an end?"), said(" Yes "), user("Other2"), said("the")]
    row = Row(words, chat)
    theirs = words.apply_chat_template(chat, return_assistant_tokens_mask=True)
    tokens, mask = row.reply.tokens, row.reply.loss_mask
    assert row.reply.parents is None and tokens.tolist() == theirs["input_ids"][: len(tokens)]
    differing = np.flatnonzero(mask != theirs["assistant_masks"][: len(tokens)])
    # Those templates also mark the line break after an end.
    assert all(tokens[n - 1] in row.ends and not mask[n] for n in differing)


@pytest.mark.parametrize(
    ("name", "kind", "arguments", "texts", "forks"),
    [
        ("phi3", "plain", {}, ["Own1<|end|>", "Own2<|end|>"], False),
        ("qwen3", "plain", {"enable_thinking": False}, ["Own1<|im_end|>", "Own2<|im_end|>"], True),
        ("gemma4_v10", "plain", {}, ["Own1<turn|>", "Own2<turn|>"], True),
        ("glm4moe", "plain", {"enable_thinking": False}, ["\nOwn1<|user|>"], False),
        ("gptoss", "plain", {}, ["<|channel|>final<|message|>Own1<|return|>"], True),
        ("deepseek_r1_distill", "plain", {}, [f"\n</think>\n\nOwn1{DEEPSEEK_END}"], True),
        ("deepseek_r1_distill", "reasoning", {}, [f"Own2\n</think>\n\nOwn1{DEEPSEEK_END}"], True),
        ("deepseekv3_v5", "reasoning", THINKING, [f"Own2</think>Own1{DEEPSEEK_END}"], True),
        ("smollm2", "reasoning", {}, ["<think>\nOwn2\n</think>\n\nOwn1<|im_end|>"], True),
        ("smollm2", "inline reasoning", {}, ["<think>\nOwn1\n</think>\n\nOwn2<|im_end|>"], False),
        ("mistral_large_4", "inline reasoning", {}, ["[THINK]Own1[/THINK]Own2</s>"], False),
        ("laguna", "plain", {}, ["\nOwn1\n</assistant>"], False),
    ],
)
def test_what_a_family_trains(name, kind, arguments, texts, forks):
    row = Row(stand_in(name)[0], CHATS[kind], arguments)
    assert row.texts[: len(texts)] == texts
    assert (row.reply.parents is not None) == forks


@pytest.mark.parametrize(
    ("name", "arguments", "end"),
    [
        ("glm4moe", {}, "<|observation|>"),
        ("gptoss", {}, "<|call|>"),
        ("gemma4_v10", {}, "<|tool_response>"),
        ("llama3_1", {"builtin_tools": ["look"]}, "<|eom_id|>"),
    ],
)
def test_a_call_ends_with_its_own_token(name, arguments, end):
    words, _ = stand_in(name, ["</tool_call>"])
    assert Row(words, CHATS["call"], arguments).texts[0].endswith(end)


def test_turns_share_the_start_of_their_contexts():
    row = Row(stand_in("qwen3")[0], [*CHATS["reasoning"], user("Other3"), said("Own5")])
    assert len(row.reply.tokens) == len(row.contexts[-1]) + sum(map(len, row.turns))


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_reasoning_may_be_in_any_field(name, field):
    words, _ = stand_in(name)
    turns = (said("Own1", **fields) for fields in ({field: "Own2"}, thought("Own2")))
    one, every = (Row(words, [user("Other1"), turn]) for turn in turns)
    assert one.texts == every.texts


def test_only_the_turns_that_are_asked_for_are_trained():
    words, _ = stand_in("smollm2")
    chat = [user("a"), said("Own1"), user("b"), said("Own2", weight=0), said("Own3"), said("Own4")]
    assert Row(words, chat, split=1).texts == [f"Own{n}<|im_end|>" for n in (1, 3, 4)]
    later = Row(words, chat, whole_chat=False, split=3)
    assert later.texts == ["Own3<|im_end|>", "Own4<|im_end|>"] and later.reply.parents is None
    assert not Row(words, [user("a"), said("Own1", train=False)]).reply.loss_mask.any()
    assert Row(words, [said("Own1"), user("a"), said("Own2")]).texts == ["Own2<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "rest"), [("qwen2_5", "42<|im_end|>"), ("llama3_1", " 42<|eot_id|>")]
)
def test_a_prompts_opening_is_not_trained(name, rest):
    words, _ = stand_in(name)
    prompt = [user("Other1"), said("It is ")]
    row = Row(words, [*prompt, said("42"), user("Other2"), said("Own2")], split=2)
    assert (
        row.contexts[0] == words.apply_chat_template(prompt, continue_final_message=True).input_ids
    )
    assert row.texts[0] == rest and row.reply.parents is None


@pytest.mark.parametrize("completion", [" blue", " blue<eos>", "</think>"])
def test_plain_text_is_the_prompt_the_completion_and_the_eos(completion):
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level(), eos_token="<eos>")
    row = Row(words, [user("The sky <think>"), said(completion)], template="plain")
    text = f"The sky <think>{completion.removesuffix('<eos>')}<eos>"
    assert row.reply.tokens.tolist() == words.encode(text)
    assert row.contexts == [words.encode("The sky <think>")] and row.ends == {words.eos_token_id}


def test_a_token_does_not_reach_back_into_the_prompt_or_gain_a_space():
    pieces = ["\u2581", "\n", "t", "h", "e", "th"]
    core = Tokenizer(models.BPE({x: n for n, x in enumerate(pieces)}, [("t", "h")]))
    core.normalizer = normalizers.Prepend("\u2581")
    core.add_special_tokens([AddedToken("</s>", normalized=False)])
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    row = Row(words, [user("et"), said("he")], template="plain")
    assert words.convert_ids_to_tokens(row.reply.tokens) == ["\u2581", *"ethe", "</s>"]
    assert row.reply.loss_mask.tolist() == [False] * 3 + [True] * 3


def test_a_base_model_whose_vocabulary_lacks_the_templates_end_gets_its_eos():
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level(), eos_token="<eos>")
    row = Row(words, [user("a"), said("b")], template=stand_in("smollm2")[0].chat_template)
    assert row.texts == ["b<|im_end|>\n<eos>"] and row.ends == {words.eos_token_id}


@pytest.mark.parametrize(
    ("name", "arguments", "turn", "message"),
    [
        ("qwen3", {"enable_thinking": False}, said("a", thinking="b"), "enable_thinking=true"),
        ("gemma4", {}, said("a <|channel> b"), "message 2: the chat template leaves out"),
        ("smollm2", {}, said("a", weight=0.5), "'weight' must be 0 or 1"),
    ],
)
def test_what_cannot_be_trained_is_refused(name, arguments, turn, message):
    with pytest.raises(InputError, match=message):
        Row(stand_in(name)[0], [user("Other1"), turn], arguments)


def test_a_long_chat_is_tokenised_about_once(monkeypatch):
    words, _ = stand_in("qwen2_5")
    chat = [x for n in range(30) for x in (user(f"{n} " * 50), said(f"{n}," * 50))]
    read, call = [], type(words).__call__
    monkeypatch.setattr(
        type(words),
        "__call__",
        lambda _, texts, **more: read.extend(texts) or call(_, texts, **more),
    )
    Row(words, chat)
    assert len("".join(read)) < 2 * len(words.apply_chat_template(chat, tokenize=False))


@pytest.mark.parametrize("name", ["qwen3", "phi3"])
def test_a_reward_model_reads_the_whole_chat(name):
    words, _ = stand_in(name)
    chat = CHATS["plain"]
    reply = ReplyEncoder(ChatEncoder(words, None, {})).scored(chat[:-1], chat[-1:], "row 1", {})
    assert reply.tokens[:-1].tolist() == words.apply_chat_template(chat).input_ids
    assert np.flatnonzero(reply.loss_mask).tolist() == [len(reply.tokens) - 1]
