"""Telling a model's reasoning from its reply."""

OPEN, CLOSE = "<think>", "</think>"


def reply_of(response: str, opens_reasoning: bool = False) -> str | None:
    """What follows the reasoning, or None if the reasoning never closes."""
    _, closed, reply = response.rpartition(CLOSE)
    if OPEN in reply or (opens_reasoning and not closed):
        return None
    return reply.lstrip() if closed else reply
