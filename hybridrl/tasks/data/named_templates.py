"""The chat templates that `data.chat_template` knows by name."""

import json
from typing import Any, NamedTuple

from hybridrl.core.errors import InputError

PLAIN = "{{ messages | map(attribute='content') | join('\n\n') }}"
_EOS = "eos_token"


class _Format(NamedTuple):
    """A format in which each turn is a header, the content, a closing token and a gap."""

    header: str
    """With `ROLE` in the place of the role's name."""
    closing: str
    """A token's text, or `_EOS` for the tokenizer's own."""
    gap: str = "\n"
    closed_roles: tuple[str, ...] = ("system", "user", "assistant")
    ends_with_gap: bool = True
    """Whether the gap also follows an assistant's turn that ends the conversation."""
    has_bos: bool = False

    def jinja(self) -> str:
        """Write the template. It refuses other roles, which the encoder then gives to the user."""
        before, after = map(json.dumps, self.header.split("ROLE"))
        closing = _EOS if self.closing == _EOS else json.dumps(self.closing)
        ends = "loop.last and turn.role == 'assistant' and not add_generation_prompt"
        gap = f"{{{{- {json.dumps(self.gap)} }}}}"
        lines = [
            *["{{- bos_token }}"] * self.has_bos,
            "{%- for turn in messages %}",
            "{%- if turn.role not in ['system', 'user', 'assistant'] %}",
            "{{- raise_exception('there is no place for the role ' + turn.role) }}",
            "{%- endif %}",
            f"{{{{- {before} + turn.role + {after} + turn.content }}}}",
            f"{{%- if turn.role in {list(self.closed_roles)} %}}{{{{- {closing} }}}}{{%- endif %}}",
            gap if self.ends_with_gap else f"{{%- if not ({ends}) %}}{gap}{{%- endif %}}",
            "{%- endfor %}",
            "{%- if add_generation_prompt %}",
            f"{{{{- {before} + 'assistant' + {after} }}}}",
            "{%- endif %}",
        ]
        return "\n".join(lines)


_FORMATS = {
    "chatml": _Format("<|im_start|>ROLE\n", "<|im_end|>"),
    "llama3": _Format(
        "<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>", gap="", has_bos=True
    ),
    "tulu": _Format("<|ROLE|>\n", _EOS, closed_roles=("assistant",), ends_with_gap=False),
    "zephyr": _Format("<|ROLE|>\n", _EOS),
}
TEMPLATES = {"plain": PLAIN} | {name: each.jinja() for name, each in _FORMATS.items()}


def closing_tokens(template: str | None, tokenizer: Any) -> tuple[str, ...]:
    """Return the token that ends a named template's turns. Refuse a tokenizer that lacks it."""
    for name, each in _FORMATS.items():
        if template != TEMPLATES[name]:
            continue
        if each.closing == _EOS and not tokenizer.eos_token:
            raise InputError(
                f"data.chat_template={name} ends a turn with the EOS, and the tokenizer has none. "
                "Set model.tokenizer to one that has."
            )
        if each.closing != _EOS and each.closing not in tokenizer.get_added_vocab():
            raise InputError(
                f"data.chat_template={name} ends a turn with {each.closing}, which is no token of "
                "this tokenizer. Use tulu or zephyr, which end it with the tokenizer's EOS."
            )
        return (tokenizer.eos_token if each.closing == _EOS else each.closing,)
    return ()
