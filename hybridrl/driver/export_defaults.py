"""Makes an export prompt, sample and stop as its run did, wherever it is loaded."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.utils._pytree import tree_leaves

from hybridrl.backends.hf.files import read_settings
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.core.config import secrets
from hybridrl.core.config.data import DataSettings
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.errors import InputError
from hybridrl.tasks.data.templates import QUESTION, SAID, ChatEncoder

_CARD = "TRAINING.md"
"""Not README.md, which is the user's to write, in `model/` and on the hub."""
_ASKED = "MarkOfTheQuestion"
_END = "{#- The defaults of training end here. #}\n"
"""Takes the line break before it, and leaves the template's own first spaces."""
_OF_THE_CALLER = {"add_generation_prompt", "continue_final_message", "chat_template"}
_KEPT = re.compile(r".*_token_id|.*cache.*|max_(length|new_tokens)|transformers_version")
"""The keys of a generation_config.json that do not change which token is drawn."""


def template_defaults(
    tokenizer: Any, data: DataSettings, encoder: ChatEncoder | None = None
) -> str:
    """Write Jinja that, in front of the chat template, gives a bare question the run's prompt.

    It supplies the template's arguments, the tools and the system prompt, unless a caller does.
    `encoder` is that of a run with tools.
    """
    question = {"role": "user", "content": _ASKED}
    system = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
    prompt = [*system, question]
    try:
        encoder = encoder or ChatEncoder(tokenizer, data.chat_template, data.chat_template_args)
        messages, arguments = encoder.template_call(prompt)
        text = encoder.render(prompt, "data")
    except InputError:  # The template needs something that only the rows give.
        return ""
    left_out = _OF_THE_CALLER | (data.chat_template_args.keys() - public(data.chat_template_args))
    lines = [
        f"{{%- if {key} is not defined or {key} is none %}}"
        f"{{%- set {key} = {_literal(value)} %}}{{%- endif -%}}"
        for key, value in arguments.items()
        if key.isidentifier() and key not in left_out and value is not None
    ]
    lines += _opening(messages, question)
    if tokenizer.bos_token:  # The run adds a BOS that the template lacks, and others do not.
        texts = text, tokenizer.bos_token + text
        without, with_bos = (tokenizer.encode(x, add_special_tokens=False) for x in texts)
        lines += ["{{- bos_token -}}"] * (without != encoder.encode([text])[0] == with_bos)
    return "".join(f"{line}\n" for line in lines)


def public(template_arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the arguments that a run stores only by a variable's name, as it does secrets."""
    stored = secrets.without_secrets(template_arguments, ("data", "chat_template_args"))
    return {key: x for key, x in stored.items() if not secrets.variables_in({key: x})}


def with_defaults(template: Any, defaults: str) -> Any:
    """Put `defaults` in front of a tokenizer's chat template, or of each one if it has several."""
    if isinstance(template, dict):
        return {name: with_defaults(each, defaults) for name, each in template.items()}
    return defaults + _END + template if template and defaults else template


def classifier_pad_token(
    tokenizer: Any, source: ModelSource, stop_tokens: Sequence[int]
) -> str | None:
    """Choose a token that a chat does not have, or else the BOS, with which none ends.

    transformers scores the last token that is not the pad. Training scored the very last, and that
    is often the EOS, which many models pad with. With None, transformers refuses a batch.
    """
    chat = [QUESTION, {"role": "assistant", "content": SAID}]
    try:
        encoder = ChatEncoder(tokenizer, None, {"add_generation_prompt": False})
        (used,) = encoder.encode([encoder.render(chat, "data", may_continue=False)])
    except InputError:  # The template needs something that only the rows give.
        used = list(stop_tokens)
    special = [i for i, token in sorted(tokenizer.added_tokens_decoder.items()) if token.special]
    free = [i for i in (tokenizer.pad_token_id, tokenizer.unk_token_id, *special) if i not in used]
    free += [tokenizer.bos_token_id] * (tokenizer.bos_token_id not in stop_tokens)
    rows = source.config().get_text_config().vocab_size
    usable = (i for i in free if i is not None and i < rows)
    return next(map(tokenizer.convert_ids_to_tokens, usable), None)


def write_generation_config(
    folder: Path, source: ModelSource, recipe: Recipe, stop_tokens: Sequence[int]
) -> None:
    """Declare every ending of the run, and the sampling that it trained on, if any.

    A supervised run keeps the initial model's sampling.
    """
    text, rollout = source.config().get_text_config(), recipe.rollout
    settings = {
        f"{x}_token_id": getattr(text, f"{x}_token_id", None) for x in ("bos", "eos", "pad")
    }
    for each in source.folders:
        stored = read_settings(Path(each, "generation_config.json"))
        stored.pop("_from_model_config", None)
        settings |= {k: x for k, x in stored.items() if recipe.is_supervised or _KEPT.fullmatch(k)}
    # The model's own come first, since transformers may pad with the first.
    own = tree_leaves(settings["eos_token_id"])
    endings = dict.fromkeys([*(each for each in own if each in stop_tokens), *stop_tokens])
    settings |= {
        "eos_token_id": list(endings) or None,
        "stop_strings": list(rollout.stop_strings) or settings.get("stop_strings"),
    }
    if not recipe.is_supervised:
        settings |= {"do_sample": True, "temperature": rollout.temperature}
        settings |= {"top_p": rollout.top_p, "top_k": rollout.top_k}
    given = {key: value for key, value in settings.items() if value is not None}
    (folder / "generation_config.json").write_text(json.dumps(given, indent=2) + "\n")


def write_model_card(folder: Path, recipe: Recipe, is_adapter: bool) -> None:
    """Say how the model was prompted. The card names no path, since it may be published."""
    lines = [
        "# A model trained with hybridrl",
        "",
        "The chat template supplies the system prompt, tools and template arguments of training, "
        f"unless you give your own. {_use_of(recipe, is_adapter)}",
    ]
    if recipe.rollout.stop_strings:
        lines += ["", "It has stop strings, so transformers' `generate` needs `tokenizer=`."]
    if pattern := recipe.data.prompt_template:
        said = "The user's message had this form, which the chat template does not apply:"
        lines += ["", said, "", *(f"    {line}" for line in pattern.splitlines())]
    (folder / _CARD).write_text("\n".join(lines) + "\n", "utf-8")


def _use_of(recipe: Recipe, is_adapter: bool) -> str:
    if recipe.algorithm.name == "reward_model":
        loading = " Load it with `num_labels=1`, and this tokenizer's `pad_token_id`." * is_adapter
        return (
            "It is a reward model: a sequence classifier with one output, which scores a whole "
            f"chat at its last token.{loading}"
        )
    if recipe.is_supervised:
        return "`generation_config.json` has the endings, and the initial model's settings."
    return (
        "`generation_config.json` has the endings and the sampling.\n\n"
        f"Responses had at most {recipe.rollout.max_new_tokens} tokens."
    )


def _opening(messages: list[dict[str, Any]], question: dict[str, Any]) -> list[str]:
    """Write Jinja that turns a conversation that opens with `question` into one with `messages`."""
    *before, last = messages
    said = last["content"] if isinstance(last["content"], str) else last["content"][0]["text"]
    added = said.partition(_ASKED)[0]
    if not (before or added):
        return []
    if last == question:
        body = [f"{{%- set messages = {_literal(before)} + messages %}}"]
    else:  # A server may pass text as parts. A question that has the addition is left as it is.
        body = [
            "{%- set asked_first = messages[0].content %}",
            "{%- if asked_first is not string and not asked_first"
            " | rejectattr('type', 'equalto', 'text') | list %}",
            "{%- set asked_first = asked_first | map(attribute='text') | join('\\n') %}",
            "{%- endif %}",
            "{%- if asked_first is string"
            + f" and not asked_first.startswith({added!r})" * bool(added)
            + " %}",
            f"{{%- set messages = {_literal(messages)} + messages[1:] %}}",
            "{%- endif %}",
        ]
    return ["{%- if messages and messages[0].role == 'user' %}", *body, "{%- endif -%}"]


def _literal(value: Any) -> str:
    """Write a value in Jinja, with the variable `asked_first` in place of the question's mark."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(x)}" for k, x in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if value is None or isinstance(value, int | float):
        return repr(value)
    return " ~ asked_first ~ ".join(map(repr, str(value).split(_ASKED)))
