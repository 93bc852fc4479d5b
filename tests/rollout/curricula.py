"""Rewards and hooks for runs with a curriculum."""

import random
import zlib


def by_letter(response, answer):
    """Rows that end in a or b are always right, in d never, and in c for half the responses."""
    if answer == "c":
        return float(zlib.crc32(response.encode()) % 2)
    return float(answer != "d")


def out_of_ten():
    return 7.0


def retrying(prompts, scored, step, state, seed):
    """Give each row that was never right again with a hint, and make one of a response."""
    state["calls"] = state.get("calls", 0) + 1
    failed = [row for row in scored if row.pass_rate == 0 and not row.is_made]
    hinted = [{"prompt": f"{row['prompt']} 9", "answer": "c"} for row in failed]
    words = [*scored[0].responses[0].split()[:2], str(state["calls"] % 10)] if scored else []
    words = [word for word in words if word.isalnum()] + [str(random.Random(seed).randrange(10))]
    return [{"prompt": " ".join(words), "answer": "c", "id": f"for {step}"}, *hinted, *prompts]
