"""The bill: a run's time and cost as ranges, with what they rest on, as JSON and as text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from hybridrl.core.units import size_text

_SECONDS_IN_AN_HOUR = 3600


class Estimate(NamedTuple):
    predicted: float
    low: float
    high: float

    def times(self, factor: float) -> "Estimate":
        return Estimate(*(factor * each for each in self))


class PhaseTime(NamedTuple):
    seconds: Estimate
    """What it adds to a step."""
    busy_s: float
    """More than that, if it runs beside other phases."""
    bound: str
    work: Mapping[str, Mapping[str, float]]
    """The busiest device's FLOPs, bytes and calls, each by kind."""


class Option(NamedTuple):
    """Another layout, or another number of devices."""

    name: str
    settings: str
    """The keys that give it, as they are typed."""
    devices: int
    step_s: float | None
    """None if it does not fit."""


@dataclass(frozen=True)
class Bill:
    basis: str
    """Where the device's rates are from: "calibrated", "card" or "guess"."""
    device: str
    caveat: str
    assumptions: tuple[str, ...]
    lengths: Mapping[str, float]
    tokens_metric: str
    tokens: int
    steps: int
    devices: int
    price: float | None
    step_s: Estimate
    phases: Mapping[str, PhaseTime]
    bound: str
    counts_all: bool
    """False if a vision tower adds work that the model of time does not know."""
    next_best: tuple[Option, ...] = ()
    other_devices: tuple[Option, ...] = ()

    @property
    def total_s(self) -> Estimate:
        return self.step_s.times(self.steps)

    @property
    def device_hours(self) -> Estimate:
        return self.total_s.times(self.devices / _SECONDS_IN_AN_HOUR)

    def predicted_seconds(self) -> list[dict[str, Any]]:
        found = {"step": self.step_s} | {name: x.seconds for name, x in self.phases.items()}
        del found["driver"]  # No metric measures it.
        busy = {name: {"busy": phase.busy_s} for name, phase in self.phases.items()}
        return [
            {"phase": name, "metric": f"time/{name}", **each._asdict(), **busy.get(name, {})}
            for name, each in found.items()
        ]

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        del fields["tokens_metric"]
        return fields | {
            "held_to_a_gpu": False,
            "step_s": self.step_s._asdict(),
            "total_s": self.total_s._asdict(),
            "device_hours": self.device_hours._asdict(),
            "cost": self.device_hours.times(self.price)._asdict() if self.price else None,
            "phases": {
                name: {**x.seconds._asdict(), "busy_s": x.busy_s, "bound": x.bound, **x.work}
                for name, x in self.phases.items()
            },
            "next_best": list(map(self._option_json, self.next_best)),
            "other_devices": list(map(self._option_json, self.other_devices)),
        }

    def _option_json(self, option: Option) -> dict[str, Any]:
        if option.step_s is None:
            return {**option._asdict(), "fits": False}
        total_s = option.step_s * self.steps
        hours = total_s * option.devices / _SECONDS_IN_AN_HOUR
        found = {"fits": True, "total_s": total_s, "device_hours": hours}
        return option._asdict() | found | {"cost": hours * self.price if self.price else None}

    def summary(self) -> str:
        return f"A step should take {_range(self.step_s, _duration)}. {self.caveat}"

    def paragraphs(self) -> Iterator[str]:
        rows = [["phase", "time", "FLOPs", "read", "sent", "mostly"]]
        for name, phase in self.phases.items():
            flops, read, sent = (
                sum(phase.work[unit].values()) for unit in ("flops", "bytes_read", "bytes_sent")
            )
            sizes = (size_text(int(size)) if size else "-" for size in (read, sent))
            counted = f"{flops:.1e}" if flops else "-"
            rows.append([name, _duration(phase.busy_s), counted, *sizes, phase.bound])
        yield f"A step on the busiest device ({self.device})\n{table(rows)}\n{self.bound}"
        cost = "set plan.price to that of a device-hour"
        if self.price:
            cost = f"{_range(self.device_hours.times(self.price), _number)}, at {self.price:g} each"
        yield (
            f"A step: {_range(self.step_s, _duration)}\n"
            f"{self.steps} step{'s' * (self.steps > 1)}: {_range(self.total_s, _duration)}\n"
            f"Device-hours: {_range(self.device_hours, _number)}\nCost: {cost}"
        ) + "".join(f"\n  {each}" for each in (*self.assumptions, self.caveat))
        for title, options in (
            (
                "The next best layouts (`auto` leaves the usual one only for a clear gain)",
                self.next_best,
            ),
            ("With half and twice the devices", self.other_devices),
        ):
            if options:
                yield "\n".join([title, *map(self._option_text, options)])

    def _option_text(self, option: Option) -> str:
        if option.step_s is None:
            return f"  No layout fits with {option.name}"
        found = self._option_json(option)
        cost = f", cost {_number(found['cost'])}" if self.price else ""
        return (
            f"  {_duration(option.step_s)} a step, {_number(found['device_hours'])} device-hours"
            f"{cost}: {option.name}"
        )


def table(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )


def _range(estimate: Estimate, text: Any) -> str:
    return f"{text(estimate.predicted)} ({text(estimate.low)} to {text(estimate.high)})"


def _number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 10 else f"{value:.2g}"


def _duration(seconds: float) -> str:
    for unit, size, least in (("days", 86400, 4), ("h", 3600, 2), ("min", 60, 17)):
        if seconds >= least * size:
            return f"{_number(seconds / size)} {unit}"
    return f"{_number(seconds)} s"
