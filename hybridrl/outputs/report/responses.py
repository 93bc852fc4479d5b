"""A logged group as the page shows it: its prompt, its responses, and what each one earned."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from hybridrl.outputs.monitoring.display import shortened
from hybridrl.outputs.report.thumbnails import thumbnails_of

_MESSAGES, _CHARACTERS, _NOTE_CHARACTERS = 24, 3000, 400
_AS_LOGGED = (
    *("reward", "advantage", "finish_reason", "status", "correct", "answered", "main_part"),
    *("reward_parts", "failed_parts", "extra_reward", "penalty"),
)


def group_of(episodes: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    first = episodes[0]
    return {
        "number": first.get("group"),
        "source": first.get("source"),
        "row": first.get("row_id"),
        "prompt": _messages(first.get("prompt") or ()),
        "answer": _note(first.get("answer")),
        "responses": [_response(row) for row in episodes],
        **({"images": images} if (images := thumbnails_of(episodes)) else {}),
    }


def _response(row: Mapping[str, Any]) -> dict[str, Any]:
    mask, earned = row.get("loss_mask", []), dict(row.get("turn_rewards") or ())
    shown = {name: row.get(name) for name in _AS_LOGGED} | {
        "extracted": _note(row.get("extracted")),
        "error": _note(row.get("error")),
        "notes": {name: _note(text) for name, text in (row.get("reward_notes") or {}).items()},
        "tokens": sum(mask),
        "limit": (row.get("context") or {}).get("max_new_tokens"),
    }
    shown = {name: value for name, value in shown.items() if value not in (None, [], {})}
    # `length` is what rollout.max_new_tokens limits: all after the prompt, or an agent's one reply.
    if calls := row.get("calls"):
        length = max(call["tokens"] for call in calls)
        return shown | {"length": length, "calls": _calls(calls), "count": len(calls)}
    turns = row.get("turns") or [{"role": "assistant", "content": row.get("response")}]
    ends = (at for at, pair in enumerate(itertools.pairwise([*mask, 0])) if pair == (1, 0))
    turns = [
        {**turn, "reward": earned.get(next(ends, None))} if turn["role"] == "assistant" else turn
        for turn in turns
    ]
    length = len(mask) - mask.index(1) if 1 in mask else 0
    return shown | {"length": length, "turns": _messages(turns)}


def _note(value: Any) -> str | None:
    if isinstance(value, dict) and value.keys() == {"$type", "value"}:  # See logged_rows.py.
        value = value["value"]
    return None if value is None else shortened(_text(value), _NOTE_CHARACTERS)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _calls(calls: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Give an agent's first calls. One `continues` another if it has all of that one's tokens."""
    shown = []
    for call in (calls := calls[:_MESSAGES]):
        parent = None if call["after"] is None else calls[call["after"]]
        continues = bool(parent and call["reused"] == parent["prompt_tokens"] + parent["tokens"])
        said = [*call["messages"][-3:], {"role": "assistant", "content": call["text"]}]
        place = {"after": call["after"], "reused": call["reused"], "continues": continues}
        shown.append(place | {"turns": _messages(said, _CHARACTERS // len(calls))})
    return shown


def _messages(
    messages: Sequence[Mapping[str, Any]], characters: int = _CHARACTERS
) -> list[dict[str, Any]]:
    if (extra := len(messages) - _MESSAGES) > 0:
        gap = {"role": "not shown", "content": f"{extra} message{'s' * (extra > 1)}"}
        messages = [*messages[: _MESSAGES // 2], gap, *messages[-_MESSAGES // 2 :]]
    shown = []
    for message in messages:
        parts = [message.get("content") or "", *(message.get("tool_calls") or ())]
        text = shortened("\n".join(map(_text, parts)), characters // len(messages))
        marks = {k: message[k] for k in ("name", "error", "reward") if message.get(k) is not None}
        shown.append({"role": str(message.get("role")), "text": text, **marks})
    return shown
