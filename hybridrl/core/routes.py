"""The experts that an engine chose for an episode's tokens, on their way to the trainer.

An episode's `model_inputs["routes"]` maps the place of a token to an array of [tokens, layers, k]
expert numbers, which begins at that token. Only layers with a router count. A token that the engine
never read, such as the last, is in no array.
"""

from collections.abc import Sequence

import numpy as np

from hybridrl.core.episode import Episode
from hybridrl.core.images import keyed

ROUTES = "routes"


def routed_tokens(episode: Episode) -> int:
    """Return the place after the last token that has a route."""
    runs = episode.model_inputs.get(ROUTES, {})
    return max((start + len(run) for start, run in runs.items()), default=0)


def add_routes(episode: Episode, routes: np.ndarray | None) -> None:
    """Record the routes of the next tokens, in one byte for each expert if that is enough."""
    start = routed_tokens(episode)
    if routes is not None and len(run := routes[: episode.length - 1 - start]):
        compact = run.astype(np.uint8 if run.max() < 256 else np.int16)
        episode.model_inputs.setdefault(ROUTES, {})[start] = compact


def copy_routes(chain: Episode, tree: Episode, places: np.ndarray) -> None:
    """Give the tree's tokens that have no route those of `chain`, whose tokens lie at `places`."""
    is_routed = np.zeros(tree.length, np.bool_)
    for start, run in tree.model_inputs.get(ROUTES, {}).items():
        is_routed[start : start + len(run)] = True
    for start, run in chain.model_inputs.get(ROUTES, {}).items():
        own = places[start : start + len(run)]
        new = np.flatnonzero(~is_routed[own])
        for part in np.split(new, np.flatnonzero(np.diff(own[new]) != 1) + 1) if len(new) else ():
            tree.model_inputs.setdefault(ROUTES, {})[int(own[part[0]])] = run[part]


def share_prompt_routes(group: Sequence[Episode]) -> None:
    """Give samples that read one prompt under the same weights the first one's routes for it.

    An engine that computes a prompt twice breaks near ties differently, and the trainer could then
    not compute it once. The last token predicts a response's first, so each sample keeps its own.
    """
    firsts: dict[tuple[int, bytes], np.ndarray] = {}
    for episode in group:
        runs, shared = episode.model_inputs.get(ROUTES, {}), int(episode.loss_mask.argmax()) - 1
        if 0 < shared < len(first := runs.get(0, ())):
            key = episode.version_range[0], keyed(episode.tokens, episode.images)[:shared].tobytes()
            runs[0] = firsts.setdefault(key, first[:shared].copy())
            runs[shared] = first[shared:].copy()
