"""A user's callbacks, which see each step and evaluation and may add to their metrics."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hybridrl.core.errors import InputError, RunError

_OFFERED = {
    "on_step": ("step", "metrics", "batch", "run"),
    "on_evaluation": ("step", "metrics", "run"),
}


class Callbacks:
    """Each is an object with `on_step` or `on_evaluation`, or a function, which is an `on_step`.

    They take what they need by parameter name, as rewards do.
    """

    def __init__(self, callbacks: Any = ()) -> None:
        self._hooks: dict[str, list[tuple[Callable[..., Any], list[str]]]] = {}
        is_many = isinstance(callbacks, Iterable) and not isinstance(callbacks, str)
        for each in callbacks if is_many else [callbacks] * (callbacks is not None):
            hooks = {event: getattr(each, event) for event in _OFFERED if hasattr(each, event)}
            if isinstance(each, type) or not (hooks or callable(each)):
                raise InputError(
                    f"callbacks: {each!r:.80} is no callback. Give a function, or an instance "
                    "that has on_step or on_evaluation."
                )
            for event, hook in (hooks or {"on_step": each}).items():
                self._hooks.setdefault(event, []).append((hook, _wanted_by(hook, event)))

    def __bool__(self) -> bool:
        return bool(self._hooks)

    def call(self, event: str, metrics: dict[str, Any], **others: Any) -> None:
        """Call the hooks of `event` in order, and add what each returns to `metrics`."""
        for hook, wanted in self._hooks.get(event, ()):
            offered = {"step": metrics["step"], "metrics": dict(metrics), **others}
            returned = hook(**{name: offered[name] for name in wanted})
            metrics |= _new_metrics(returned, metrics, _name_of(hook))


def _wanted_by(hook: Callable[..., Any], event: str) -> list[str]:
    offered, parameters = _OFFERED[event], inspect.signature(hook).parameters.values()
    for each in parameters:
        is_optional = each.default is not each.empty or each.kind is each.VAR_KEYWORD
        by_place = each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL)
        if not is_optional and (by_place or each.name not in offered):
            raise InputError(
                f"callbacks: {_name_of(hook)} takes '{each.name}', which it cannot be given. Name "
                f"its parameters from {', '.join(offered)}."
            )
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    return [name for name in offered if takes_all or name in {x.name for x in parameters}]


def _new_metrics(returned: Any, known: Mapping[str, Any], hook: str) -> dict[str, Any]:
    if not isinstance(returned, Mapping | None):
        raise RunError(
            f"The callback {hook} returned {returned!r:.60}. Return a mapping of metrics, or "
            "nothing. To end the run, call run.stop()."
        )
    added = {}
    for name, value in (returned or {}).items():
        if name not in known:
            try:
                added[str(name)] = value if isinstance(value, str | None) else float(value)
            except (TypeError, ValueError, RuntimeError):
                raise RunError(
                    f"The callback {hook} gave {value!r:.60} for {name}. Give one number."
                ) from None
        elif value is not known[name] and value != known[name]:
            raise RunError(f"The callback {hook} gave {name}, which is taken. Use another name.")
    return added


def _name_of(hook: Callable[..., Any]) -> str:
    return getattr(hook, "__qualname__", type(hook).__name__)
