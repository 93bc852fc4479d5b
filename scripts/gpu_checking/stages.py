"""The stages, with the most telling first. Each is a selection of the tests marked `gpu`."""

from typing import NamedTuple


class Stage(NamedTuple):
    name: str
    tests: str
    """A file, or one test of it, as pytest names them."""
    deadline_s: float
    packages: tuple[str, ...] = ()
    """What must be installed, beside pytest."""
    gpus: int = 1
    uses_hub: bool = False
    trains_outside_ray: bool = False


_DEVICE_CODE = ("torch", "transformers")
_RUNS = (*_DEVICE_CODE, "ray", "pydantic")

STAGES = (
    Stage("main_job", "tests/gpu/test_main_job.py", 465, _RUNS),
    Stage("one_device", "tests/gpu/test_one_device.py", 420, _DEVICE_CODE, trains_outside_ray=True),
    Stage("lora", "tests/backends/fsdp/test_lora.py", 180, (*_DEVICE_CODE, "peft")),
    Stage("runs", "tests/gpu/test_runs.py", 420, _RUNS),
    Stage(
        "layouts", "tests/backends/fsdp/test_layouts.py", 360, _DEVICE_CODE, trains_outside_ray=True
    ),
    Stage("memory", "tests/gpu/test_memory.py", 360, _RUNS, trains_outside_ray=True),
    Stage("logprob_gap", "tests/gpu/test_logprob_gap.py", 360, _RUNS),
    Stage("images", "tests/gpu/test_images.py", 465, (*_RUNS, "torchvision")),
    Stage("calibration", "tests/gpu/test_calibration.py", 120, _RUNS),
    Stage("speed", "tests/gpu/test_speed.py", 465, _DEVICE_CODE),
    Stage("sleep_wake", "tests/gpu/test_vllm.py::test_sleep_and_wake", 300, (*_RUNS, "vllm")),
    Stage(
        "tensor_parallel",
        "tests/gpu/test_vllm.py::test_a_run_learns_at_tensor_parallel_2",
        360,
        (*_RUNS, "vllm"),
        gpus=2,
    ),
    Stage(
        "slices",
        "tests/gpu/test_vllm.py::test_a_rank_receives_its_slice_of_a_mixture_of_experts",
        360,
        (*_RUNS, "vllm"),
        gpus=2,
    ),
    Stage("sglang", "tests/gpu/test_sglang.py", 465, (*_RUNS, "sglang")),
    Stage(
        "megatron",
        "tests/backends/megatron/test_layouts.py",
        360,
        (*_DEVICE_CODE, "megatron-core"),
        trains_outside_ray=True,
    ),
    Stage("decoding", "tests/gpu/test_decoding.py", 465, (*_RUNS, "vllm")),
    Stage("example", "tests/gpu/test_example.py", 465, (*_RUNS, "vllm", "datasets"), uses_hub=True),
)
