"""Answering one completion or chat request, whole or as server-sent events, for as long as its client stays."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from lakemill_serving.server.errors import DISCONNECTED, ApiError
from lakemill_serving.server.generation import Delta, Generation, GenerationSpec
from lakemill_serving.server.metrics import Metrics
from lakemill_serving.server.protocol import GenerationRequest
from lakemill_serving.server.served import ServedModel

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold the events back
]


class Completion(Response):
    """A response that is still being generated. However it ends, it gives its slots back."""

    def __init__(
        self, request: GenerationRequest, served: ServedModel, specs: list[GenerationSpec], metrics: Metrics
    ) -> None:
        super().__init__()
        self._request, self._metrics = request, metrics
        self._loop = asyncio.get_running_loop()
        self._arrivals: asyncio.Queue[tuple[int, Delta] | None] = asyncio.Queue()  # None: the client has left
        self.generations = [Generation(served, spec, partial(self._deliver, i)) for i, spec in enumerate(specs)]
        self._prompt_tokens = sum(len(spec.prompt) for spec in specs[:: request.n or 1])
        self._completion_tokens = 0
        self._head = {
            "id": f"{request.id_prefix}-{uuid.uuid4().hex}",
            "object": request.object_name(),
            "created": int(time.time()),
            "model": served.label,
            "system_fingerprint": served.label,
            "version": served.version,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        status = DISCONNECTED
        self._metrics.prompt_tokens.inc(self._prompt_tokens)
        try:
            if self._request.stream:
                status = await self._stream(send)
            else:
                response = await self._whole()
                status = response.status_code
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            for generation in self.generations:
                generation.cancelled = True
            self._metrics.requests.labels(status).inc()
            if status == 200:
                self._metrics.request_seconds.observe(time.monotonic() - self.generations[0].arrived)
            self.generations.clear()  # they refer back to this, and a cycle would keep replaced weights in memory

    def _deliver(self, index: int, delta: Delta) -> None:
        self._loop.call_soon_threadsafe(self._arrivals.put_nowait, (index, delta))

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._arrivals.put_nowait(None)

    async def _choices(self) -> AsyncIterator[dict[str, Any]]:
        unfinished = len(self.generations)
        while unfinished:
            arrival = await self._arrivals.get()
            if arrival is None:
                raise ApiError(DISCONNECTED, "disconnected", "The client left.")
            index, delta = arrival
            if delta.finish == "error":
                raise ApiError(500, "generation_failed", "The model failed. The server's log has the cause.")
            if delta.finish:
                unfinished -= 1
                self._completion_tokens += delta.generated
            yield self._request.choice(index, delta)

    async def _whole(self) -> Response:
        try:
            choices = sorted([choice async for choice in self._choices()], key=lambda choice: choice["index"])
        except ApiError as error:
            return error.response()
        return JSONResponse(self._head | {"choices": choices, "usage": self._usage()})

    async def _stream(self, send: Send) -> int:
        async def event(data: str, *, last: bool = False) -> None:
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": not last})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        for choice in self._request.opening_choices():
            await event(json.dumps(self._head | {"choices": [choice]}))
        try:
            async for choice in self._choices():
                await event(json.dumps(self._head | {"choices": [choice]}))
        except ApiError as error:
            await event(json.dumps(error.body()), last=True)
            return error.status
        if self._request.stream_options and self._request.stream_options.include_usage:
            await event(json.dumps(self._head | {"choices": [], "usage": self._usage()}))
        await event("[DONE]", last=True)
        return 200

    def _usage(self) -> dict[str, int]:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
