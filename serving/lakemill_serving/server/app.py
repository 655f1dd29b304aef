"""The HTTP routes."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import prometheus_client
from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from lakemill.config.serving import Serve
from lakemill.errors import UsageError
from lakemill.weight_sync import codec
from lakemill_serving.server import guard
from lakemill_serving.server.completions import Completion
from lakemill_serving.server.engine import Engine
from lakemill_serving.server.errors import ApiError
from lakemill_serving.server.following import Follower
from lakemill_serving.server.metrics import Metrics
from lakemill_serving.server.preview import build_preview
from lakemill_serving.server.protocol import CompletionRequest
from lakemill_serving.server.served import PREVIEW, Served, Shelf

log = logging.getLogger(__name__)
routes = APIRouter()

_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_INLINE_BODY_BYTES = 4096  # a longer prompt is tokenized on another thread, so that streams keep flowing


@dataclass(frozen=True)
class Service:
    settings: Serve
    sync_token: str | None
    device: str
    shelf: Shelf
    metrics: Metrics
    engine: Engine
    follower: Follower | None


def build_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.engine.start()
        if service.follower:
            service.follower.start(service.settings.poll_seconds)
        yield
        service.engine.stop()
        if service.follower:
            service.follower.stop()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.service, app.state.receiving = service, asyncio.Lock()
    app.include_router(routes)
    app.add_exception_handler(ApiError, _refuse)
    app.add_exception_handler(HTTPException, _refuse)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        hint = "These models continue text and do not chat: use POST /v1/completions, or GET /v1/models."
        error = ApiError(error.status_code, "unknown_url", f"There is no {request.method} {request.url.path}. {hint}")
    assert isinstance(error, ApiError)
    return error.response()


def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def _admitted(request: Request) -> Service:
    guard.check_client(request, _service(request).settings.api_key)
    return _service(request)


def _find(shelf: Shelf, name: str) -> Served:
    if served := shelf.find(name):
        return served
    if name == shelf.default:
        raise ApiError(503, "not_ready", f"No {name} is loaded yet. The server's log says why.", "model")
    known = f"This server has: {', '.join(shelf.models)}." if shelf.models else "This server has no model yet."
    raise ApiError(404, "model_not_found", f'There is no model "{name}". {known}', "model")


def _card(name: str, served: Served) -> dict[str, Any]:
    standard = {"id": name, "object": "model", "created": served.created, "owned_by": "lakemill"}
    return standard | {"weights": served.label, "version": served.version, "context_length": served.context}


@routes.post("/v1/completions")
async def complete(request: Request) -> Response:
    try:
        return await _complete(request, _admitted(request))
    except ApiError as error:
        _service(request).metrics.requests.labels(error.status).inc()
        return error.response()


async def _complete(request: Request, service: Service) -> Completion:
    limits = service.settings
    body = await guard.read_body(request, limits.max_body_megabytes, "serve.max_body_megabytes")
    asked = CompletionRequest.parse(body)
    served = _find(service.shelf, asked.model or service.shelf.default)
    if len(body) <= _INLINE_BODY_BYTES:
        tasks = asked.tasks(served, limits)
    else:
        tasks = await asyncio.to_thread(asked.tasks, served, limits)
    completion = Completion(asked, served, tasks, service.metrics)
    if not service.engine.submit(completion.generations):
        completion.generations.clear()
        raise ApiError(429, "queue_full", "The server's queue is full. Try again shortly, or raise serve.max_queue.")
    return completion


@routes.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    return {"object": "list", "data": [_card(*entry) for entry in _admitted(request).shelf.models.items()]}


@routes.get("/v1/models/{name:path}")
async def show_model(request: Request, name: str) -> dict[str, Any]:
    return _card(name, _find(_admitted(request).shelf, name))


@routes.put(codec.PATH)
async def receive_weights(request: Request) -> dict[str, Any]:
    service = _service(request)
    guard.check_trainer(request, service.sync_token)
    try:
        payload = await guard.read_body(request, service.settings.max_weights_megabytes, "serve.max_weights_megabytes")
        # Payloads are applied in the order in which they arrived whole, so an upload that stalls holds up no other.
        async with request.app.state.receiving:
            digest = request.headers.get(codec.DIGEST_HEADER)
            served = await asyncio.to_thread(build_preview, payload, digest, service.device)
            service.shelf.put(PREVIEW, served)
    except (UsageError, ApiError) as error:
        service.metrics.pushes.labels("refused").inc()
        log.warning("Refused weights from a trainer. %s", error)
        raise error if isinstance(error, ApiError) else ApiError(400, "invalid_weights", str(error)) from None
    service.metrics.pushes.labels("applied").inc()
    log.info("Serving %s.", served.label)
    return _card(PREVIEW, served)


@routes.get("/health")
async def health(request: Request) -> dict[str, str]:
    if not _service(request).engine.is_alive:
        raise ApiError(503, "engine_stopped", "The engine has stopped. Restart the server.")
    return {"status": "ok"}


@routes.get("/ready")
async def ready(request: Request) -> dict[str, str]:
    shelf = _service(request).shelf
    _find(shelf, shelf.default)
    return await health(request)


@routes.get("/metrics")
async def metrics(request: Request) -> Response:
    text = prometheus_client.generate_latest(_admitted(request).metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


def _offer(path: str, file: str, media_type: str) -> None:
    async def send() -> Response:
        content = (files(__package__) / "page" / file).read_bytes()
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    routes.get(path)(send)


_offer("/", "index.html", "text/html")
_offer("/page.css", "page.css", "text/css")
_offer("/page.js", "page.js", "text/javascript")
