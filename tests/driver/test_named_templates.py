"""The chat templates that have a name: their text, SFT's loss mask, and the export."""

import json

import pytest
import transformers

from hybridrl import InputError
from hybridrl.tasks.data.named_templates import TEMPLATES, closing_tokens
from hybridrl.tasks.data.templates import ChatEncoder, read_chat_template
from tests import tiny
from tests.driver.test_supervised import train, written
from tests.runs import rollouts
from tests.runs import train as train_on_rollouts
from tests.vocabularies import byte_level

ROLES = "system", "user", "assistant", "user", "assistant"
CHAT = [{"role": role, "content": text} for role, text in zip(ROLES, "SQARB", strict=True)]
HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n".format
# The whole chat, with what SFT trains in brackets.
TEXTS = {
    "tulu": "<|system|>\nS\n<|user|>\nQ\n<|assistant|>\n[A</s>]\n"
    "<|user|>\nR\n<|assistant|>\n[B</s>]",
    "zephyr": "<|system|>\nS</s>\n<|user|>\nQ</s>\n<|assistant|>\n[A</s>]\n"
    "<|user|>\nR</s>\n<|assistant|>\n[B</s>]\n",
    "chatml": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n"
    "<|im_start|>assistant\n[A<|im_end|>]\n<|im_start|>user\nR<|im_end|>\n"
    "<|im_start|>assistant\n[B<|im_end|>]\n",
    "llama3": f"<s>{HEADER('system')}S<|eot_id|>{HEADER('user')}Q<|eot_id|>{HEADER('assistant')}"
    f"[A<|eot_id|>]{HEADER('user')}R<|eot_id|>{HEADER('assistant')}[B<|eot_id|>]",
}
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    """A model whose tokenizer spells any text, and has no template."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level(SPECIAL), bos_token="<s>", eos_token="</s>"
    )
    folder = tmp_path_factory.mktemp("base")
    tiny.save_model(folder, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("name", sorted(TEMPLATES.keys() - {"plain"}))
def test_sft_trains_the_replies_and_the_export_prompts_alike(name, base_model, tmp_path):
    data = {"train": written(tmp_path / "chat.jsonl", [{"messages": CHAT}]), "chat_template": name}
    run = train("sft", base_model, tmp_path, {"data": data, "train.steps": 1})
    tokenizer, (row,) = transformers.AutoTokenizer.from_pretrained(run / "model"), rollouts(run, 1)
    pieces = zip(map(tokenizer.decode, row["tokens"]), row["loss_mask"], strict=True)
    marked = "".join(f"[{text}]" if trained else text for text, trained in pieces)
    assert marked.replace("][", "") == TEXTS[name].rstrip()
    whole = TEXTS[name].replace("[", "").replace("]", "")
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == whole
    prompt = tokenizer.apply_chat_template(CHAT[:-1], tokenize=False, add_generation_prompt=True)
    assert prompt == whole.rpartition("B")[0]
    endings = json.loads((run / "model/generation_config.json").read_text())["eos_token_id"]
    assert row["tokens"][-1] in endings


def test_sampling_stops_at_the_token_that_closes_a_turn(base_model, tmp_path):
    run = train_on_rollouts(
        base_model, tmp_path, {"data.chat_template": "chatml", "train.steps": 1}
    )
    stops = json.loads((run / "checkpoints/000001/checkpoint.json").read_text())["stop_tokens"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(base_model)
    assert set(tokenizer.convert_ids_to_tokens(stops)) == {"<|im_end|>", "</s>"}


def test_a_tools_result_is_given_to_the_user():
    chat = [*CHAT[1:3], {"role": "tool", "content": "42"}]
    text = ChatEncoder(tiny.tokenizer(), "tulu", {}).render(chat, "data")
    assert "42" in text.rpartition("<|user|>")[2] and "<|tool|>" not in text


def test_a_tokenizer_without_the_closing_token_and_an_unknown_name_are_refused():
    with pytest.raises(InputError, match=r"<\|im_end\|>, which is no token.*Use tulu or zephyr"):
        closing_tokens(TEMPLATES["chatml"], tiny.tokenizer())
    with pytest.raises(InputError, match="one of plain, chatml, llama3, tulu, zephyr"):
        read_chat_template("tulu3")


def test_a_file_of_such_a_name_is_still_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tulu").write_text("{{ mine }}")
    assert read_chat_template("tulu") == "{{ mine }}"
