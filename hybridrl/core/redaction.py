"""Keeping the secrets that this process has met out of all that it prints."""

import urllib.parse
from typing import Any, Self

HIDDEN = "***"

_SHORTEST = 6
"""A shorter secret, such as `EMPTY`, would also hide ordinary words."""

_known: set[str] = set()


class Secret(str):
    """Text that holds secrets. Each process that it is sent to learns to hide them."""

    parts: tuple[str, ...]

    def __new__(cls, text: str, parts: tuple[str, ...] = ()) -> Self:
        secret = super().__new__(cls, text)
        secret.parts = parts
        for part in parts:
            remember(part)
        return secret

    def __reduce__(self) -> tuple[Any, ...]:
        return Secret, (str(self), self.parts)


def remember(secret: str) -> None:
    """Hide `secret` from now on, also as a URL or Python's `repr` would spell it."""
    if len(secret) >= _SHORTEST:
        quoted = urllib.parse.quote(secret, safe="", errors="replace")
        _known.update((secret, quoted, urllib.parse.unquote(secret), repr(str(secret))[1:-1]))


def known() -> list[str]:
    """List the secrets that this process has met, for another process to `remember`."""
    return sorted(_known)


def redacted(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def unfinished_secret(text: str) -> int:
    """Count the last characters of a stream so far that could be the start of a secret."""
    starts = (secret[:n] for secret in list(_known) for n in range(1, len(secret)))
    return max((len(each) for each in starts if text.endswith(each)), default=0)
