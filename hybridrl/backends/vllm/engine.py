"""vLLM as a `Stepper`, inside the generator's own process."""

import dataclasses
import functools
import importlib
import logging
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from hybridrl.backends.compiling import check_compiler
from hybridrl.backends.engine import Completion, EngineSettings, Request, StopStrings, routed_layers
from hybridrl.backends.vllm.arguments import engine_arguments, environment
from hybridrl.backends.vllm.images import ImagePrompts
from hybridrl.backends.weight_sync.expected import update_shapes
from hybridrl.backends.weight_sync.protocol import WeightStream
from hybridrl.core.errors import (
    InputError,
    UnsuitedEngineError,
    WeightUpdateError,
    WorkerLostError,
    first_line,
)

log = logging.getLogger(__name__)

T = TypeVar("T")


def _noticing_deaths(method: Callable[..., T]) -> Callable[..., T]:
    """Report the death of a tensor-parallel worker as a lost worker, which a restart can cure."""

    @functools.wraps(method)
    def guarded(self: "VllmEngine", *args: Any) -> T:
        try:
            return method(self, *args)
        except Exception as error:
            executor = getattr(self._engine, "model_executor", None)
            workers = getattr(executor, "workers", ())
            if any(not worker.proc.is_alive() for worker in workers):
                raise WorkerLostError(f"A process of a vLLM replica died: {error}") from error
            raise

    return guarded


def _engine_args(settings: EngineSettings) -> Any:
    from vllm import EngineArgs

    try:
        return EngineArgs(**engine_arguments(settings))
    except TypeError as error:
        raise InputError(f"rollout.vllm_args: {error}.") from None


def configure(settings: EngineSettings) -> Any:
    """Make vLLM's config. It records no routes if that is all that vLLM objects to."""
    plain = _engine_args(dataclasses.replace(settings, record_routes=False))
    if not settings.record_routes:
        return plain.create_engine_config()
    recording = _engine_args(settings)
    try:
        config = recording.create_engine_config()
        if not config.model_config.get_num_experts_per_tok():
            raise ValueError("It cannot tell how many experts a token has.")
    except ValueError as error:
        config = plain.create_engine_config()
        cause = error.errors()[0]["msg"] if hasattr(error, "errors") else error  # pydantic's
        log.warning(f"Training without routing replay, since vLLM reports no experts: {cause}")
    return config


@dataclasses.dataclass
class _OpenRequest:
    request: Request
    stop_strings: StopStrings
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    routes: list[np.ndarray] = dataclasses.field(default_factory=list)


class _CoreOutputs:
    """Takes the tokens of vLLM's core before its output processor can, which is slow at it.

    That shares a thread with the scheduler, and on a GPU this thread limits decoding.
    """

    def __init__(self, processor: Any) -> None:
        self._process, processor.process_outputs = processor.process_outputs, self._keep
        self._kept: list[Any] = []

    def _keep(self, outputs: list[Any], *, iteration_stats: Any, **options: Any) -> Any:
        self._kept = outputs
        if iteration_stats is None:  # Unless it logs statistics, it only has requests to forget.
            outputs = [each for each in outputs if each.finish_reason is not None]
        return self._process(outputs, iteration_stats=iteration_stats, **options)

    def take(self) -> list[Any]:
        """Return the last step's outputs."""
        kept, self._kept = self._kept, []
        return kept


class VllmEngine:
    def __init__(self, settings: EngineSettings) -> None:
        if settings.device.type == "cuda":
            check_compiler("vLLM")
        # These come first, since vLLM replaces some of transformers' config classes.
        self._shapes = update_shapes(settings.source)
        self._routed_layers = routed_layers(settings.source) if settings.record_routes else []
        os.environ.update(environment(settings.device.type))
        from vllm import LLMEngine

        importlib.import_module("hybridrl.backends.vllm.scheduling")
        self._settings = dataclasses.replace(settings, record_routes=bool(self._routed_layers))
        if records_on_cpu := self._settings.record_routes and settings.device.type == "cpu":
            from hybridrl.backends.vllm import cpu_routes
        quiet = settings.engine_args.get("disable_log_stats", True)
        try:
            config = configure(self._settings)
            self._engine = LLMEngine.from_vllm_config(config, disable_log_stats=quiet)
        except (ValueError, RuntimeError) as error:  # Its kernel may keep the routes to itself.
            if "routed-experts" not in str(error).lower():
                raise
            raise InputError(f"vLLM: {error} Set train.routing_replay=false.") from None
        except (AttributeError, KeyError, TypeError, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # The machine's fault, not the model's.
                raise
            log.info("vLLM could not build the model.", exc_info=True)
            raise UnsuitedEngineError(
                f"vLLM cannot build the model: {first_line(error)}."
            ) from None
        if records_on_cpu:
            cpu_routes.hash_blocks(self._engine.engine_core.engine_core)
        self._outputs = _CoreOutputs(self._engine.output_processor)
        vision = settings.source.vision
        self._with_images = ImagePrompts(vision, settings.dtype) if vision else None
        self._open: dict[str, _OpenRequest] = {}
        """By vLLM's own ids."""

    def add(self, requests: Sequence[Request]) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        for request in requests:
            routes_from = (
                len(request.tokens) if request.routes_from is None else request.routes_from
            )
            parameters = SamplingParams(
                temperature=request.sampling.temperature,
                top_p=request.sampling.top_p,
                top_k=request.sampling.top_k,
                seed=request.seed,
                max_tokens=request.max_new_tokens,
                ignore_eos=True,  # The stop tokens already hold every declared ending.
                stop_token_ids=list(self._settings.stop_tokens),
                detokenize=False,  # Its own tokenizer may read the same files differently.
                logprobs=0,
                logit_bias=dict.fromkeys(self._settings.never_sampled, -math.inf) or None,
                output_kind=RequestOutputKind.FINAL_ONLY,
                routed_experts_prompt_start=routes_from,
                skip_reading_prefix_cache=not self._settings.share_prompts,
            )
            prompt = {"type": "token", "prompt_token_ids": list(request.tokens)}
            if self._with_images and request.images:
                prompt = self._with_images(request)
            key = self._engine.add_request(request.id, prompt, parameters)
            self._open[key] = _OpenRequest(request, StopStrings(request, self._settings))

    @_noticing_deaths
    def step(self) -> list[Completion]:
        if not self._open:
            return []
        self._engine.step()
        completions = []
        for output in self._outputs.take():
            if (own := self._open.get(output.request_id)) is None:
                continue
            reason: Any = None if output.finish_reason is None else str(output.finish_reason)
            if reason not in (None, "stop", "length"):
                raise WorkerLostError(f"vLLM ended a request with '{reason}'.")
            if output.routed_experts is not None:
                own.routes.append(output.routed_experts)
            if output.new_token_ids:
                own.tokens += output.new_token_ids
                # Each place's first entry is that of the token that was sampled.
                own.logprobs += output.new_logprobs.logprobs[:, 0].tolist()
                if own.stop_strings.end(own.tokens):
                    reason = "stop"
            if reason:
                completions.append(self._completion(self._open.pop(output.request_id), reason))
                if not output.finished:
                    self._engine.abort_request([output.request_id], internal=True)
        return completions

    @_noticing_deaths
    def abort(self) -> list[Completion]:
        partial = [self._completion(each, "abort") for each in self._open.values() if each.tokens]
        self._engine.abort_request(list(self._open), internal=True)
        self._open.clear()
        # A step that was scheduled ahead must end before the weights change under it.
        while self._engine.engine_core.engine_core.batch_queue:
            self._engine.step()
        return partial

    @_noticing_deaths
    def sleep(self) -> None:
        self._engine.sleep(level=2)

    @_noticing_deaths
    def wake_weights(self) -> None:
        if self._engine.is_sleeping():
            self._engine.wake_up(tags=["weights"])

    @_noticing_deaths
    def update_weights(self, weights: WeightStream) -> None:
        errors = self._engine.collective_rpc("receive_weights", args=(weights, self._shapes))
        for error in filter(None, errors):
            raise error
        self.clear_cache()

    @_noticing_deaths
    def clear_cache(self) -> None:
        self._engine.reset_encoder_cache()
        if not self._engine.reset_prefix_cache():
            raise WeightUpdateError("vLLM kept cached keys and values that it was told to forget.")

    @_noticing_deaths
    def wake_cache(self) -> None:
        if self._engine.is_sleeping():
            self._engine.wake_up(tags=["kv_cache"])

    def close(self) -> None:
        # vLLM would unmap a sleeping engine's memory twice. Alone, it has no process to end.
        alone = self._settings.device.type == "cuda" and self._settings.tensor_parallel == 1
        if not (alone and self._engine.is_sleeping()):
            self._engine.engine_core.shutdown()

    def _completion(
        self, own: _OpenRequest, reason: Literal["stop", "length", "abort"]
    ) -> Completion:
        routes = None
        if own.routes and own.request.routes_from is not None:
            # vLLM has rows for dense layers too.
            routes = np.concatenate(own.routes)[:, self._routed_layers]
        return Completion(own.request.id, own.tokens, own.logprobs, reason, routes=routes)
