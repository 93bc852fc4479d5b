"""An engine in a process of its own, as in a run. vLLM also patches PyTorch where it loads."""

import asyncio
import contextlib
import multiprocessing
import pickle
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from hybridrl.backends import selection
from hybridrl.backends.engine import EngineSettings
from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.weight_sync.protocol import WeightStream
from hybridrl.core.errors import WeightUpdateError
from tests import ranks
from tests.backends.weight_sync.links import CPU, sent
from tests.tiny import EOS, SECOND_EOS


def _model_of(engine):
    if hasattr(engine, "_model"):
        return engine._model
    return engine._engine.model_executor.driver_worker.model_runner.get_model()


def _interrupted_update(stepper):
    with pytest.raises(WeightUpdateError, match="left out"):
        transport = selection.transport_for(CPU)
        sent([], lambda end: stepper.update_weights(WeightStream([end])), transport, 2**15, CPU)


def _poison(stepper):
    """Do to the weights what a GPU's sleep does."""
    if hasattr(stepper, "processes"):  # They are out of reach, so an update leaves them NaN.
        return _interrupted_update(stepper)
    return [each.data.fill_(torch.nan).numel() for each in _model_of(stepper).parameters()]


def _packed_addresses(stepper):
    layers = [each for each in _model_of(stepper).modules() if hasattr(each, "packed_weight")]
    return [torch.ops.mkldnn.data_ptr(layer.packed_weight) for layer in layers]


def _without_own_kernels(stepper):
    """Act as on a machine with no compiler. It must come before the first update."""
    from hybridrl.backends.vllm import cpu

    cpu._kernels = lambda: None


def _calls_of_vllms_attention(stepper):
    """Count them from the first time that this is asked."""
    from vllm import _custom_ops as ops

    if not isinstance(ops.cpu_attention_with_kv_cache, mock.Mock):
        ops.cpu_attention_with_kv_cache = mock.Mock(wraps=ops.cpu_attention_with_kv_cache)
    return ops.cpu_attention_with_kv_cache.call_count


def _requests_in_vllm(stepper):
    engine = stepper._engine
    scheduler = engine.engine_core.engine_core.scheduler
    return engine.get_num_unfinished_requests() + scheduler.get_num_unfinished_requests()


async def _generate(engine, requests, interrupt=None):
    """With `interrupt`, call that method once the first request has ended."""
    engine.resume()
    calls = [asyncio.create_task(engine.generate(each)) for each in requests]
    if interrupt:
        await calls[0]
        getattr(engine, interrupt)()
    return await asyncio.gather(*calls)


async def _held_back(engine, request):
    """Tell whether a request waits through a pause, and return its completion."""
    engine.pause()
    before, call = engine.progress, asyncio.create_task(engine.generate(request))
    await asyncio.sleep(0.2)
    waited = not call.done() and engine.progress == before
    engine.resume()
    return waited, await call


def _serve(connection, name, settings):
    torch.set_num_threads(1)
    engine = selection.start_engine(name, settings)
    scenarios = {"generate": _generate, "held_back": _held_back}
    probes = (
        _poison,
        _packed_addresses,
        _without_own_kernels,
        _calls_of_vllms_attention,
        _requests_in_vllm,
    )
    inside = {probe.__name__[1:]: probe for probe in probes}
    with asyncio.Runner() as runner:
        while (call := connection.recv())[0] != "close":
            try:
                if call[0] in scenarios:
                    result = runner.run(scenarios[call[0]](engine, *call[1:]))
                elif call[0] in inside:
                    result = engine.call(inside[call[0]], engine.stepper)
                else:
                    result = getattr(engine, call[0])
                    result = result(*call[1:]) if callable(result) else result
            except Exception as error:
                result = error
            connection.send_bytes(pickle.dumps(result))
    engine.close()


class RemoteEngine:
    def __init__(self, name, folder, device=CPU, dtype=torch.float32, **settings):
        settings = {"stop_tokens": (EOS, SECOND_EOS), "kv_cache_bytes": 2**25, **settings}
        settings.setdefault("max_tokens", 256)
        settings = EngineSettings(ModelSource(folder), device, dtype, **settings)
        self._device = device
        self._connection, theirs = multiprocessing.Pipe()
        self._ended = ranks.start(_serve, theirs, name, settings)
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ConnectionError):  # It has died, and the next line says why.
            self._connection.send(("close",))
        self._ended()

    def __getstate__(self):
        """Another process may make the calls, while this one keeps the engine's lifetime."""
        return {"_device": self._device, "_connection": self._connection}

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)

        def call(*arguments):
            self._connection.send((name, *arguments))
            assert self._connection.poll(600), f"{name} hung"
            if isinstance(result := pickle.loads(self._connection.recv_bytes()), Exception):
                raise result
            return result

        return call

    def load(self, tensors, version=0):
        """A model's folder, or named tensors."""
        if isinstance(tensors, str):
            tensors = load_file(f"{tensors}/model.safetensors").items()
        transport = selection.transport_for(self._device)
        sent(
            tensors,
            lambda end: self.update_weights(WeightStream([end]), version),
            transport,
            2**15,
            self._device,
        )
