"""The calls that only do something on a GPU, held to the installed vLLM's signatures."""

import inspect
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from hybridrl.backends.engine import EngineSettings
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.vllm import engine as vllm_engine
from hybridrl.backends.vllm.arguments import engine_arguments, environment
from hybridrl.backends.vllm.description import VllmDescription
from hybridrl.core.errors import WeightUpdateError
from tests import ranks
from tests.runs import needs_vllm


def calls_of_a_gpu_step(folder):
    import os

    os.environ.update(environment("cpu"))
    import vllm
    from vllm.v1.executor.abstract import SLEEP_TAGS

    from hybridrl.backends.vllm.worker import WeightReceiver

    torch.cuda.get_device_capability = lambda _: (10, 0)
    settings = EngineSettings(ModelSource(folder), torch.device("cuda"), torch.bfloat16, 64)
    arguments = engine_arguments(settings)
    known = set(inspect.signature(vllm.EngineArgs).parameters)
    assert {*arguments, *VllmDescription.reserved_args} - known == set()
    assert arguments["enable_sleep_mode"] and arguments["load_format"] == "dummy"

    engine = vllm_engine.VllmEngine.__new__(vllm_engine.VllmEngine)
    engine._open, engine._engine = {}, mock.create_autospec(vllm.LLMEngine, instance=True)
    engine._shapes, engine._engine.collective_rpc.return_value = {"norm": (4,)}, [None]
    engine.sleep()
    engine.wake_weights()
    engine.update_weights("stream")
    engine.wake_cache()
    calls = [(name, args, kwargs) for name, args, kwargs in engine._engine.mock_calls]
    rpc = next(call for call in calls if call[0] == "collective_rpc")
    inspect.signature(getattr(WeightReceiver, rpc[1][0])).bind("self", *rpc[2]["args"])
    assert {call[2]["tags"][0] for call in calls if call[0] == "wake_up"} == set(SLEEP_TAGS)
    engine._engine.reset_prefix_cache.return_value = False
    with pytest.raises(WeightUpdateError, match="told to forget"):
        engine.update_weights("stream")
    return [(name, kwargs) for name, _, kwargs in calls if "." not in name and "(" not in name]


@pytest.mark.parametrize("statistics", [None, "logged"])
def test_vllm_processes_only_last_outputs_unless_it_logs_statistics(statistics):
    processor = SimpleNamespace(process_outputs=lambda outputs, iteration_stats: outputs)
    taken = vllm_engine._CoreOutputs(processor)
    outputs = [SimpleNamespace(finish_reason=reason) for reason in (None, 0, None)]  # 0 is "stop".
    processed = processor.process_outputs(outputs, iteration_stats=statistics)
    assert processed == (outputs if statistics else outputs[1:2])
    assert (taken.take(), taken.take()) == (outputs, [])


@needs_vllm
def test_sleep_wake_and_update_follow_vllms_interface(tiny_model):
    made = ranks.start(calls_of_a_gpu_step, tiny_model())()
    calls = [call for call in made if call[0] != "is_sleeping"]
    assert calls == [
        ("sleep", {"level": 2}),
        ("wake_up", {"tags": ["weights"]}),
        ("collective_rpc", {"args": ("stream", {"norm": (4,)})}),
        ("reset_encoder_cache", {}),
        ("reset_prefix_cache", {}),
        ("wake_up", {"tags": ["kv_cache"]}),
    ]
