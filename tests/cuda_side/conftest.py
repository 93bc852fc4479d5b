import contextlib
import functools

import pytest

from tests.cuda_side import cards, families


@pytest.fixture(scope="session")
def on_card():
    """Give a function that runs another on a card. Each card has one process, started once."""
    with contextlib.ExitStack() as stack:
        process_of = functools.cache(
            lambda card: stack.enter_context(cards.process(cards.imitate, card))
        )
        yield lambda card, *call: process_of(card).submit(*call).result(timeout=900)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Give a function from a family to its checkpoint's folder, made once."""

    @functools.cache
    def folder(family, seed=0):
        return families.save_model(tmp_path_factory.mktemp(family), family, seed)

    return folder
