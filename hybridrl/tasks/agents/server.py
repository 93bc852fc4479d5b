"""The HTTP side of the endpoint: keys, retries, and keeping clients waiting.

It runs on the generator's event loop and listens on loopback, since agents run on the same node.
"""

import asyncio
import contextlib
import hashlib
import json
import secrets
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from hybridrl.tasks.agents.calls import Event, Exchange, Refusal
from hybridrl.tasks.agents.chat_api import ChatCompletions, openai_error
from hybridrl.tasks.agents.messages_api import Messages, anthropic_error
from hybridrl.tasks.agents.responses_api import Responses
from hybridrl.tasks.agents.session import AgentSession, OpenCall

HOST = "127.0.0.1"
LARGEST_REQUEST_BYTES = 2**26
_APIS: dict[str, Callable[[bytes, dict[str, Any]], Exchange]] = {
    "chat/completions": ChatCompletions,
    "responses": Responses,
    "messages": Messages,
}
_SILENCE_S, _LONGEST_SILENCE_S = 1.0, 15.0
"""Between blanks: for a client that does not state its time-out, and for any client."""
_IDLE_CONNECTION_S = 7 * 24 * 3600


@dataclass(eq=False)
class _Attempts:
    """A call, and the number of requests that wait for it."""

    call: OpenCall
    waiting: int = 0


@dataclass(eq=False)
class Access:
    """One episode's address and key."""

    url: str
    """Without `/v1`."""
    key: str
    session: AgentSession
    stored: dict[str, Any] = field(default_factory=dict)
    attempts: dict[bytes, list[_Attempts]] = field(default_factory=lambda: defaultdict(list))
    """By a digest of the request."""


class AgentServer:
    def __init__(self, model_name: str, context_tokens: int) -> None:
        self._episodes: dict[str, Access] = {}
        self._model = {  # With the fields of both makers' lists.
            **dict.fromkeys(("id", "display_name"), model_name),
            **dict.fromkeys(("object", "type"), "model"),
            **dict.fromkeys(("max_model_len", "max_input_tokens"), context_tokens),
            "created": 0,
            "created_at": "1970-01-01T00:00:00Z",
            "owned_by": "hybridrl",
        }

    async def start(self) -> None:
        application = web.Application(client_max_size=LARGEST_REQUEST_BYTES)
        # Anthropic's client adds /v1 to its base URL, and OpenAI's expects it there.
        application.router.add_route("*", "/{episode}{_:(?:/+v1)*}/{path:.*}", self._handle)
        self._runner = web.AppRunner(
            application,
            access_log=None,
            handler_cancellation=True,
            keepalive_timeout=_IDLE_CONNECTION_S,
            shutdown_timeout=0.1,
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, HOST, 0, backlog=4096).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    @contextlib.contextmanager
    def serving(self, session: AgentSession) -> Iterator[Access]:
        name, port = secrets.token_hex(6), self._runner.addresses[0][1]
        access = Access(f"http://{HOST}:{port}/{name}", secrets.token_hex(24), session)
        self._episodes[name] = access
        try:
            yield access
        finally:
            del self._episodes[name]

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        path, access = request.match_info["path"].strip("/"), None
        try:
            access = self._authorised(request)
            return await self._route(request, path, access)
        except web.HTTPRequestEntityTooLarge:
            most = f"{LARGEST_REQUEST_BYTES // 2**20} MiB"
            refusal = Refusal(f"A request may have at most {most}.", 413, "request_too_large")
        except Refusal as error:
            refusal = error
        except ConnectionError:  # The client has left, so nobody reads this.
            return web.Response(status=499)
        except Exception:
            refusal = Refusal(f"The endpoint failed:\n{traceback.format_exc()}", 500)
        if access:
            access.session.note_refusal(refusal)
        is_anthropic = path.startswith("messages") or "anthropic-version" in request.headers
        body = (anthropic_error if is_anthropic else openai_error)(refusal)
        return web.json_response(body, status=refusal.status)

    def _authorised(self, request: web.Request) -> Access:
        access, headers = self._episodes.get(request.match_info["episode"]), request.headers
        given = headers.get("x-api-key", ""), headers.get("authorization", "").rpartition(" ")[2]
        if access and any(x.isascii() and secrets.compare_digest(x, access.key) for x in given):
            return access
        said = "This is not the key of a running episode. Use its own base_url and api_key."
        raise Refusal(said, 401, "invalid_api_key")

    async def _route(self, request: web.Request, path: str, access: Access) -> web.StreamResponse:
        if request.method == "POST" and path in _APIS:
            return await _answer(request, path, access)
        if request.method == "POST" and path == "messages/count_tokens":
            call = Messages(await request.read(), access.stored).call
            return web.json_response({"input_tokens": access.session.count_tokens(call)})
        if request.method == "GET" and path == "models":
            ends = dict.fromkeys(("first_id", "last_id"), self._model["id"])
            listing = {"object": "list", "data": [self._model], "has_more": False}
            return web.json_response(listing | ends)
        if request.method == "GET" and path.startswith("models/"):
            return web.json_response(self._model | {"id": path.removeprefix("models/")})
        known = ", ".join(f"/v1/{each}" for each in (*_APIS, "models"))
        raise Refusal(f"There is no {request.method} /v1/{path:.100}. There are {known}.", 404)


async def _answer(request: web.Request, path: str, access: Access) -> web.StreamResponse:
    body = await request.read()
    exchange = _APIS[path](body, access.stored)
    alike = access.attempts[hashlib.sha256(path.encode() + body).digest()]
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    if not (attempts := _retried(alike, is_retry)):
        alike.append(attempts := _Attempts(access.session.begin(exchange.call)))
    kind = "text/event-stream" if exchange.streams else "application/json"
    response = web.StreamResponse(headers={"content-type": kind, "cache-control": "no-cache"})

    async def write(text: str) -> None:
        await response.prepare(request)
        await response.write(text.encode())

    sampling = attempts.call.sampling
    attempts.waiting += 1
    try:
        # Clients time silences and not whole calls, so they are sent what parsers pass over.
        while not (await asyncio.wait([sampling], timeout=_silence_s(request)))[0]:
            await write(":\n\n" if exchange.streams else " ")
    finally:
        attempts.waiting -= 1
    transport = request.transport
    if sampling.cancelled() or sampling.exception() or not transport or transport.is_closing():
        raise ConnectionAbortedError
    replies = access.session.deliver(attempts.call)
    if exchange.streams:
        await write("".join(map(_as_text, exchange.events(replies))))
    else:
        await write(json.dumps(exchange.body(replies)))
    return response


def _retried(alike: list[_Attempts], is_retry: bool) -> _Attempts | None:
    """Find the call that a request repeats. Otherwise it asks for another sample.

    A client may give up before its leaving shows here, so one that says it retries is believed.
    """
    undelivered = [each for each in alike if not each.call.replies]
    left = [each for each in undelivered if not each.waiting]
    return next(iter(left or ((undelivered or alike[::-1]) if is_retry else ())), None)


def _silence_s(request: web.Request) -> float:
    """Return a quarter of the time-out that OpenAI's and Anthropic's clients state."""
    with contextlib.suppress(KeyError, ValueError):
        stated_s = float(request.headers["x-stainless-read-timeout"])
        return min(_LONGEST_SILENCE_S, max(0.05, stated_s / 4))
    return _SILENCE_S


def _as_text(event: Event) -> str:
    name, data = event
    heading = f"event: {name}\n" if name else ""
    return f"{heading}data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
