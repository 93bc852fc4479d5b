"""SGLang's scheduler on one rank, taking its calls from the generator.

SGLang's own loop runs, with its overlap of scheduling and computing. It asks for input before each
forward pass, and that is where calls are answered. So SGLang needs neither its tokenizer's
processes nor their sockets, and a group's requests arrive together.
"""

from array import array
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Literal

import torch
from sglang.srt.entrypoints.engine import _set_envs_and_config
from sglang.srt.managers import io_struct
from sglang.srt.managers import scheduler as library
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, ServerArgs

from hybridrl.backends.engine import Completion, EngineSettings, Request, StopStrings
from hybridrl.backends.sglang.arguments import SPARE_TOKENS
from hybridrl.backends.sglang.loading import load
from hybridrl.backends.sglang.sampling import sample
from hybridrl.backends.weight_sync.expected import Shapes
from hybridrl.backends.weight_sync.protocol import WeightStream
from hybridrl.core.errors import (
    HybridRLError,
    InputError,
    RunError,
    WeightUpdateError,
    first_line,
)

_Passes = Generator[None, None, list[Completion]]
"""Yields wherever SGLang's loop is to go round once."""


def run_scheduler(
    rank: int,
    connection: Connection,
    settings: EngineSettings,
    arguments: dict[str, Any],
    shapes: Shapes,
    routed_layers: list[int],
) -> None:
    """Start as SGLang's launcher would start this rank, and answer calls for good."""
    try:
        server = ServerArgs(**arguments)
        library.configure_logger(server)
        server.resolve_once()
        server.check_server_args()
    except (TypeError, ValueError, AssertionError) as error:
        if not settings.engine_args:
            raise
        raise InputError(f"rollout.sglang_args: {first_line(error).rstrip('.')}.") from None
    _set_envs_and_config(server)
    library.load_plugins()
    ranks = library.SpawnRanks(world_rank=rank, dp_rank=None, gpu_id=rank)
    library.publish(server, role="scheduler", ranks=ranks)
    library.configure_scheduler_process(server, rank)
    scheduler = _SteppedScheduler(server, PortArgs("", "", "", 0, "", "", None, None))
    if (room := scheduler.max_total_num_tokens) < settings.max_tokens + SPARE_TOKENS:
        raise RunError(
            f"SGLang found memory to cache {room} tokens, and a sequence may have "
            f"{settings.max_tokens}. Free the device, or use shorter sequences."
        )
    scheduler.passes = _Calls(scheduler, rank, settings, shapes, routed_layers).answer(connection)
    scheduler.run_event_loop()


class _SteppedScheduler(library.Scheduler):
    passes: Iterator[None]

    def init_ipc_channels(self, port_args: Any) -> None:
        self.ipc_channels = library.SchedulerIpcChannels.create(
            port_args=port_args,
            is_rank_zero=False,  # Only that rank would open sockets.
            skip_tokenizer_init=True,
            metrics_enabled=False,
            enable_scripted_runtime=False,
        )
        self.load_snapshot_writer = self.recv_from_tokenizer = None

    def ingest_requests(self, stop_at_pause: bool = False) -> list[Any]:
        next(self.passes)
        return []

    def _create_generation_req(self, *args: Any, **kwargs: Any) -> Any:
        kwargs["eos_token_ids"] = None  # The stop tokens already hold every declared ending.
        self.newest = super()._create_generation_req(*args, **kwargs)
        return self.newest


@dataclass
class _Decoding:
    request: Request
    state: Any
    """SGLang's `Req`."""
    stop_strings: StopStrings
    followers: list[Request] = field(default_factory=list)
    """Requests with the same prompt, which wait until it is in the prefix cache."""
    stopped_at: int | None = None
    """The length at which a stop string was completed. SGLang ends it a pass or two later."""


class _Calls:
    """The methods that `SglangEngine` calls. Every rank gets the same calls, and acts alike."""

    def __init__(
        self,
        scheduler: Any,
        rank: int,
        settings: EngineSettings,
        shapes: Shapes,
        routed_layers: list[int],
    ) -> None:
        self._scheduler, self._rank, self._settings = scheduler, rank, settings
        self._shapes, self._routed_layers = shapes, routed_layers
        self._runner = scheduler.tp_worker.model_runner
        self._runner.sample = self._sample
        self._open: dict[str, _Decoding] = {}

    def answer(self, connection: Connection) -> Iterator[None]:
        result: Any = None
        while True:
            connection.send((result, True))
            method, arguments = connection.recv()
            result = getattr(self, method)(*arguments)
            if isinstance(result, Generator):
                result = yield from result

    def step(self, added: Sequence[Request]) -> _Passes:
        leaders: dict[tuple[int, ...], _Decoding] = {}
        for request in added:
            if leader := leaders.get(prompt := tuple(request.tokens)):
                leader.followers.append(request)
            elif (response := self._add(request)) and self._settings.share_prompts:
                leaders[prompt] = response
        yield
        ended = []
        for each in list(self._open.values()):
            tokens = each.state.output_ids
            while each.followers and (tokens or each.state.finished()):
                self._add(each.followers.pop(0))
            if tokens and not each.stopped_at and each.stop_strings.end(tokens):
                each.stopped_at = len(tokens)
                each.state.to_finish = library.FINISH_ABORT()
            if each.state.finished():
                ended.append(self._ended(self._open.pop(each.request.id)))
        return ended

    def abort(self) -> _Passes:
        """SGLang takes another pass to end a request. Its tokens are not returned."""
        counts = {key: len(each.state.output_ids) for key, each in self._open.items()}
        self._scheduler.abort_request(io_struct.AbortReq(abort_all=True))
        while not self._scheduler.is_fully_idle():
            yield
        ended, self._open = self._open, {}
        return [
            self._ended(each) if each.stopped_at else self._completion(each, counts[key], "abort")
            for key, each in ended.items()
            if counts[key]
        ]

    def sleep(self) -> None:
        updater = self._scheduler.weight_updater
        if awake := [tag for tag in ("kv_cache", "weights") if tag not in updater.offload_tags]:
            updater.release_memory_occupation(io_struct.ReleaseMemoryOccupationReqInput(tags=awake))

    def wake(self, tag: str) -> None:
        updater = self._scheduler.weight_updater
        if tag in updater.offload_tags:
            updater.resume_memory_occupation(io_struct.ResumeMemoryOccupationReqInput(tags=[tag]))

    def update_weights(self, weights: WeightStream) -> HybridRLError | None:
        """Return any error, after which the rank can still take another update."""
        try:
            load(self._runner, weights, self._shapes, self._rank, self._settings.tensor_parallel)
        except HybridRLError as error:
            return error
        return self.clear_cache()

    def clear_cache(self) -> HybridRLError | None:
        if self._scheduler.flush_cache():
            return None
        return WeightUpdateError("SGLang kept cached keys and values that it was told to forget.")

    def _add(self, request: Request) -> _Decoding:
        limits = SamplingParams(
            max_new_tokens=request.max_new_tokens, stop_token_ids=set(self._settings.stop_tokens)
        )
        limits.normalize(None)
        has_routes = self._settings.record_routes and request.routes_from is not None
        message = io_struct.TokenizedGenerateReqInput(
            rid=request.id,
            input_ids=array("q", request.tokens),
            sampling_params=limits,
            return_logprob=True,
            logprob_start_len=-1,
            top_logprobs_num=0,
            stream=False,
            return_routed_experts=has_routes,
            routed_experts_start_len=request.routes_from or 0,
            **dict.fromkeys(("input_text", "input_embeds", "mm_inputs")),
            **dict.fromkeys(("token_type_ids", "token_ids_logprob")),
        )
        self._scheduler.handle_generate_request(message)
        response = _Decoding(request, self._scheduler.newest, StopStrings(request, self._settings))
        self._open[request.id] = response
        return response

    def _sample(self, output: Any, batch: Any) -> torch.Tensor:
        requests = [self._open[key].request for key in batch.rids]
        lengths = batch.seq_lens_cpu.tolist()
        tokens, output.next_token_logprobs = sample(output.next_token_logits, requests, lengths)
        return tokens

    def _ended(self, response: _Decoding) -> Completion:
        tokens = response.state.output_ids
        if response.stopped_at or (tokens and tokens[-1] in self._settings.stop_tokens):
            return self._completion(response, response.stopped_at or len(tokens), "stop")
        if len(tokens) != response.request.max_new_tokens:
            reason = response.state.finished_reason.to_json()
            raise RunError(f"SGLang ended a request after {len(tokens)} tokens, with {reason}.")
        return self._completion(response, len(tokens), "length")

    def _completion(
        self, response: _Decoding, count: int, reason: Literal["stop", "length", "abort"]
    ) -> Completion:
        request, state, routes = response.request, response.state, None
        if state.routed_experts is not None:  # SGLang has rows for dense layers too.
            read = len(request.tokens) + count - 1 - (request.routes_from or 0)
            routes = state.routed_experts[:read, self._routed_layers].numpy()
        logprobs = list(state.logprob.output_token_logprobs_val[:count])
        return Completion(
            request.id, list(state.output_ids[:count]), logprobs, reason, routes=routes
        )
