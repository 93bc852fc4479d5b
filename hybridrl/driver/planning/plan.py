"""The plan: what a recipe comes to on given hardware, as numbers, as JSON and as text."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from hybridrl.core.layout import ParallelDims
from hybridrl.core.resolved import ResolvedConfig
from hybridrl.core.units import ceil_div, size_text
from hybridrl.driver.planning.arrangement import Arrangement
from hybridrl.driver.planning.bill import Bill, table
from hybridrl.driver.planning.hardware import DEVICES_ON_A_NODE, Hardware

_OF_AN_ENGINE = frozenset(
    {"engine", "engine_replicas", "generator_devices", "max_sequences", "batched_tokens"}
    | {"kv_cache", "kv_cache_bytes", "least_kv_cache_bytes", "buckets", "bucket_bytes"}
    | {"engine_tensor_parallel", "full_sequences_in_cache"}
)
"""The keys that the JSON lacks if nothing generates."""


class Usage(NamedTuple):
    """Bytes of tensors on one device at one moment."""

    weights: int = 0
    """The trainer's shards."""
    gathered: int = 0
    """Whole layers and their gradients on their way through a collective, or to the engine."""
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    engine: int = 0
    """The engine's own weights."""
    kv_cache: int = 0
    buckets: int = 0
    own_roles: int = 0
    """What the user's own roles declare."""

    @property
    def total(self) -> int:
        return sum(self)

    def plus(self, *others: "Usage") -> "Usage":
        return Usage(*map(sum, zip(self, *others, strict=True)))


@dataclass(frozen=True)
class Placement:
    """Neighbouring devices that hold the same roles."""

    devices: range
    roles: tuple[str, ...]
    phases: Mapping[str, Usage]
    """Each phase at its fullest moment."""
    reserves: Mapping[str, int]
    """Room left on each device for what is not a tensor."""
    layout: ParallelDims | None = None
    """That of a role on devices of its own, unless it is plain FSDP."""

    @property
    def fullest_phase(self) -> str:
        return max(self.phases, key=lambda name: self.phases[name].total)

    @property
    def peak_bytes(self) -> int:
        """0 on a device that an evaluation leaves idle, since no replica of the engine has it."""
        return max((usage.total for usage in self.phases.values()), default=0)

    @property
    def needed_bytes(self) -> int:
        return self.peak_bytes + sum(self.reserves.values())


@dataclass(frozen=True)
class Plan:
    choices: ResolvedConfig
    hardware: Hardware
    hypothetical: bool
    """The GPUs are not present, so the plan can be shown but not run."""
    placements: tuple[Placement, ...]
    host: Mapping[str, int]
    """Host memory over all nodes, apart from what CPU devices hold."""
    checkpoint_bytes: int
    """One checkpoint, of all trained roles."""
    checkpoints_on_disk: int
    export_bytes: int
    engine_replicas: int
    notes: tuple[str, ...] = ()
    suggestions: tuple[str, ...] = ()
    """If it does not fit: sets of `key=value`, any one of which makes it fit."""
    full_sequences: int = 0
    """The longest sequences that one replica's cache holds."""
    bill: Bill | None = None
    """None if it does not fit, or is an evaluation's."""

    @property
    def devices_per_replica(self) -> int:
        return self.choices.engine_tensor_parallel

    @property
    def layout_by_key(self) -> dict[str, int]:
        """The numbers that the layout's keys came to."""
        sizes = Arrangement.chosen_in(self.choices).by_key()
        return {"cluster.devices": self.choices.devices, **sizes}

    @property
    def peak_bytes_per_device(self) -> int:
        """Tensors on the fullest device, without the reserves."""
        return max(each.peak_bytes for each in self.placements)

    @property
    def host_bytes(self) -> int:
        shared = self.placements if self.hardware.kind == "cpu" else ()
        return sum(self.host.values()) + sum(len(p.devices) * p.peak_bytes for p in shared)

    @property
    def host_bytes_by_node(self) -> list[int]:
        """Divide it among the nodes. The trainers' nodes hold all but the processes themselves."""
        devices, size = self.choices.devices, self.hardware.node_devices or DEVICES_ON_A_NODE
        if self.hardware.kind == "cpu" and not self.hardware.node_devices:
            return [self.host_bytes]
        trainers, processes = devices - self.choices.generator_devices, self.host["processes"]
        return [
            ceil_div(processes * min(size, devices - first), devices)
            + (self.host_bytes - processes) * max(0, min(size, trainers - first)) // trainers
            for first in range(0, devices, size)
        ]

    @property
    def disk_bytes(self) -> int:
        return self.checkpoints_on_disk * self.checkpoint_bytes + self.export_bytes

    @property
    def missing_device_bytes(self) -> int:
        if self.hardware.kind == "cpu":
            return 0
        return max(0, max(p.needed_bytes for p in self.placements) - self.hardware.device_bytes)

    @property
    def missing_host_bytes(self) -> int:
        return max(0, self.host_bytes - (self.hardware.host_bytes or self.host_bytes))

    @property
    def missing_bytes(self) -> int:
        """Over all devices and hosts."""
        return self.choices.devices * self.missing_device_bytes + self.missing_host_bytes

    @property
    def fits(self) -> bool:
        return not self.missing_bytes

    def __repr__(self) -> str:
        return self.render()

    def render(self) -> str:
        """The whole plan, with the shortfall if there is one."""
        return _render(self)

    def summary(self) -> str:
        return _summary(self)

    def shortfall(self) -> str:
        """Empty if the plan fits."""
        return _shortfall(self)

    def predictions(self) -> dict[str, Any]:
        """List the predicted seconds and bytes, each with the metric that measures it."""
        if not (bill := self.bill):
            return {}
        peaks = {"host": ("memory/all/host_peak_bytes", self.host_bytes)}
        for process in ("trainer", "generator") if self.hardware.kind == "cuda" else ():
            usages = [(name, x) for each in self.placements for name, x in each.phases.items()]
            if peak := max(_bytes_of(process, *each) for each in usages):
                peaks[process] = f"memory/{process}/device_peak_bytes", peak
        return {
            "basis": bill.basis,
            "held_to_a_gpu": False,
            "caveat": bill.caveat,
            "counts_all": bill.counts_all,
            "tokens": {"metric": bill.tokens_metric, "predicted": bill.tokens},
            "seconds": bill.predicted_seconds(),
            "bytes": [
                {"phase": name, "metric": metric, "predicted": size}
                for name, (metric, size) in peaks.items()
            ],
        }

    def to_json(self) -> dict[str, Any]:
        left_out = {"least_microbatch_tokens", *(() if self.choices.generates else _OF_AN_ENGINE)}

        def shown(values: Mapping[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in values.items() if key not in left_out}

        fields = {
            "fits": self.fits,
            "peak_bytes_per_device": self.peak_bytes_per_device,
            "missing_device_bytes": self.missing_device_bytes,
            "missing_host_bytes": self.missing_host_bytes,
            "remedies": list(self.suggestions),
            "hypothetical": self.hypothetical,
            "hardware": asdict(self.hardware),
            "choices": shown(asdict(self.choices)),
            "engine_replicas": self.engine_replicas,
            "placements": [
                {
                    "devices": list(each.devices),
                    "roles": list(each.roles),
                    "phases": {name: shown(x._asdict()) for name, x in each.phases.items()},
                    "unmeasured_reserves": dict(each.reserves),
                    **({"layout": asdict(each.layout)} if each.layout else {}),
                }
                for each in self.placements
            ],
            "host_bytes": self.host_bytes,
            "host": dict(self.host),
            "host_bytes_by_node": self.host_bytes_by_node,
            "full_sequences_in_cache": self.full_sequences,
            "checkpoint_bytes": self.checkpoint_bytes,
            "disk_bytes": self.disk_bytes,
            "notes": list(self.notes),
            "bill": self.bill and self.bill.to_json(),
            "predictions": self.predictions(),
        }
        return shown(fields)


def _bytes_of(process: str, phase: str, usage: Usage) -> int:
    """Tell the engine's tensors from the trainer's, where the two share a device."""
    engine = usage.engine + usage.kv_cache + usage.activations * (phase == "generate")
    return engine if process == "generator" else usage.total - engine


def _summary(plan: Plan) -> str:
    choices, bill = plan.choices, plan.bill
    plain = Arrangement.chosen_in(choices) == Arrangement()
    is_known = bill and (bill.basis != "guess" or plan.hardware.kind == "cuda")
    notes = (*[bill.summary()] * bool(is_known), *plan.notes) if bill else plan.notes
    layout = "" if plain else f"{_layout(plan)}\n"
    engine = f", {choices.engine} engine with {size_text(choices.kv_cache_bytes)} of KV cache"
    return (
        f"{_devices(plan)}, {choices.dtype}{engine if choices.generates else ''}.\n{layout}"
        f"{choices.tokens_per_microbatch} tokens a micro-batch, {choices.recomputed_layers} "
        f"layers recomputed, offload {choices.offload}.\n"
        f"At most {size_text(plan.peak_bytes_per_device)} of tensors on a device, and "
        f"{size_text(plan.disk_bytes)} on disk."
    ) + "".join(f"\n{note}" for note in notes)


def _shortfall(plan: Plan) -> str:
    if plan.fits:
        return ""
    lines = []
    if plan.missing_device_bytes:
        worst = max(plan.placements, key=lambda each: each.needed_bytes)
        reserved = sum(worst.reserves.values())
        lines.append(
            f"The run does not fit, by {size_text(plan.missing_device_bytes)} a GPU: "
            f"'{worst.fullest_phase}' needs {size_text(worst.peak_bytes)} and the reserves "
            f"{size_text(reserved)}, of {size_text(plan.hardware.device_bytes)}."
        )
    if plan.missing_host_bytes:
        lines.append(
            f"The run does not fit in host memory, by {size_text(plan.missing_host_bytes)}: it "
            f"needs {size_text(plan.host_bytes)} of {size_text(plan.hardware.host_bytes or 0)}."
        )
    if not plan.suggestions:
        return "\n".join(
            [*lines, "No small change makes it fit. Use a smaller model, or more memory."]
        )
    return "\n".join(
        [*lines, "Any one of these fits:", *(f"  {each}" for each in plan.suggestions)]
    )


def _render(plan: Plan) -> str:
    choices = plan.choices
    engine = [
        ("rollout.engine", choices.engine),
        ("rollout.kv_cache", size_text(choices.kv_cache_bytes)),
        ("rollout.bucket_size", size_text(choices.bucket_bytes)),
    ]
    chosen = [
        ("model.dtype", choices.dtype),
        ("train.backend", choices.backend),
        *engine * choices.generates,
        ("train.tokens_per_microbatch", str(choices.tokens_per_microbatch)),
        ("train.recomputed_layers", str(choices.recomputed_layers)),
        ("train.offload", choices.offload),
        ("tokens in the longest sequence", str(choices.max_tokens)),
        *[("sequences decoded at once", str(choices.max_sequences))] * choices.generates,
        *[("longest sequences in a cache", str(plan.full_sequences))] * choices.generates,
    ]
    on_cpu = plan.host_bytes - sum(plan.host.values())
    nodes = plan.host_bytes_by_node
    fullest = size_text(max(nodes))
    each = f" over {len(nodes)} nodes, with {fullest} on the fullest" if len(nodes) > 1 else ""
    totals = (
        f"Host memory: {size_text(plan.host_bytes)}{each} "
        f"({_listed({'devices': on_cpu, **plan.host})})\n"
        f"Disk: {size_text(plan.disk_bytes)} ({plan.checkpoints_on_disk} checkpoints of "
        f"{size_text(plan.checkpoint_bytes)}, exported model {size_text(plan.export_bytes)})"
    )
    return "\n\n".join(
        [
            f"{_devices(plan)}\n{_layout(plan)}\n{table(chosen)}",
            *map(_placement, plan.placements),
            totals,
            *(plan.bill.paragraphs() if plan.bill else ()),
            *plan.notes,
            _shortfall(plan) or _verdict(plan),
        ]
    )


def _verdict(plan: Plan) -> str:
    if plan.hardware.kind == "cpu":
        needed, limit = plan.host_bytes, plan.hardware.host_bytes or plan.host_bytes
        return f"The run fits: {size_text(needed)} of the host's {size_text(limit)}."
    needed = max(each.needed_bytes for each in plan.placements)
    return (
        f"The run fits: {size_text(needed)} of {size_text(plan.hardware.device_bytes)} on the "
        "fullest GPU, reserves included."
    )


def _devices(plan: Plan) -> str:
    count = plan.choices.devices
    plural = "s" * (count > 1)
    if plan.hardware.kind == "cpu":
        return f"{count} CPU device{plural}"
    absent = " (not present)" * plan.hypothetical
    return f"{count} GPU{plural} of {size_text(plan.hardware.device_bytes)}{absent}"


def _sizes(layout: ParallelDims, devices: int) -> str:
    sizes = {
        "replicas": layout.replicas,
        "pipeline": layout.pipeline,
        "data": layout.data(devices) // layout.replicas,
        "sequence": layout.sequence,
        "tensor": layout.tensor,
    }
    text = " x ".join(f"{name} {n}" for name, n in sizes.items() if n > 1 or name == "data")
    return text + f", experts over {layout.expert}" * (layout.expert > 1)


def _layout(plan: Plan) -> str:
    devices = plan.choices.policy_devices
    training = _sizes(plan.choices.layout, devices)
    if not plan.choices.generates:
        return f"Training on {devices}: {training}."
    own = plan.choices.generator_devices
    return (
        f"Training on {devices}: {training}. "
        f"Generating on {f'{own} more' if own else 'the same'}: "
        f"replicas {plan.engine_replicas} x tensor {plan.devices_per_replica}."
    )


def _placement(placement: Placement) -> str:
    first, last = placement.devices[0], placement.devices[-1]
    devices = f"Devices {first} to {last}" if last > first else f"Device {first}"
    usages = placement.phases.values()
    kinds = [kind for kind in Usage._fields if any(getattr(usage, kind) for usage in usages)]
    rows = [["phase", *(kind.replace("_", " ") for kind in kinds), "total"]]
    for name, usage in placement.phases.items():
        sizes = [*(getattr(usage, kind) for kind in kinds), usage.total]
        rows.append([name, *(size_text(size) if size else "-" for size in sizes)])
    layout = f" ({_sizes(placement.layout, len(placement.devices))})" if placement.layout else ""
    text = f"{devices}: {', '.join(placement.roles)}{layout}\n{table(rows)}"
    if placement.reserves:
        text += f"\n  Reserves (unmeasured): {_listed(placement.reserves)}"
    return text


def _listed(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {size_text(size)}" for name, size in sizes.items() if size)
