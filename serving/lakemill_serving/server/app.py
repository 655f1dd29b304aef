"""The HTTP routes."""

import asyncio
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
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
from lakemill_serving.server import access
from lakemill_serving.server.chat_protocol import ChatRequest
from lakemill_serving.server.completion_protocol import CompletionRequest
from lakemill_serving.server.completions import Completion
from lakemill_serving.server.engine import Engine
from lakemill_serving.server.errors import ApiError
from lakemill_serving.server.following import Follower
from lakemill_serving.server.metrics import Metrics
from lakemill_serving.server.preview import build_preview
from lakemill_serving.server.protocol import GenerationRequest
from lakemill_serving.server.served import PREVIEW, ServedModel, ServedModels

log = logging.getLogger(__name__)
routes = APIRouter()

_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_INLINE_BODY_BYTES = 4096  # a longer prompt is tokenized on another thread, so that streams keep flowing
_LONG_BODY_BYTES = 65_536  # longer ones take turns on one thread, since tokenizing takes many times their size


@dataclass(frozen=True)
class Service:
    """The parts of a running server, which its routes share."""

    settings: Serve
    sync_token: str | None
    device: str
    models: ServedModels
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
        app.state.long_prompts.shutdown(cancel_futures=True)
        if service.follower:
            service.follower.stop()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.service, app.state.receiving = service, asyncio.Lock()
    app.state.long_prompts = ThreadPoolExecutor(1, "long-prompts")
    app.include_router(routes)
    app.add_exception_handler(ApiError, _refuse)
    app.add_exception_handler(HTTPException, _refuse)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        hint = "Use POST /v1/chat/completions, POST /v1/completions, or GET /v1/models."
        error = ApiError(error.status_code, "unknown_url", f"There is no {request.method} {request.url.path}. {hint}")
    assert isinstance(error, ApiError)
    return error.response()


def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def _authorized_service(request: Request) -> Service:
    access.check_client(request, _service(request).settings.api_key)
    return _service(request)


def _find(models: ServedModels, name: str) -> ServedModel:
    if served := models.find(name):
        return served
    if name == models.default:
        raise ApiError(503, "not_ready", f"No {name} is loaded yet. The server's log says why.", "model")
    known = f"This server has: {', '.join(models.by_name)}." if models.by_name else "This server has no model yet."
    raise ApiError(404, "model_not_found", f'There is no model "{name}". {known}', "model")


def _model_object(service: Service, name: str, served: ServedModel) -> dict[str, Any]:
    standard = {"id": name, "object": "model", "created": served.created, "owned_by": "lakemill"}
    weights = {"weights": served.label, "version": served.version, "erased": served.version in service.models.erased}
    abilities = {"context_length": served.context, "max_tokens": service.settings.max_tokens, "chat": served.can_chat}
    return standard | weights | abilities


@routes.post("/v1/completions")
async def complete(request: Request) -> Response:
    return await _answer(request, CompletionRequest)


@routes.post("/v1/chat/completions")
async def chat(request: Request) -> Response:
    return await _answer(request, ChatRequest)


async def _answer(request: Request, kind: type[GenerationRequest]) -> Response:
    try:
        return await _complete(request, _authorized_service(request), kind)
    except ApiError as error:
        _service(request).metrics.requests.labels(error.status).inc()
        return error.response()


async def _complete(request: Request, service: Service, kind: type[GenerationRequest]) -> Completion:
    limits = service.settings
    body = await access.read_body(
        request, limits.max_body_megabytes, "serve.max_body_megabytes", limits.read_timeout_seconds
    )
    asked = kind.parse(body)
    served = _find(service.models, asked.model or service.models.default)
    if len(body) <= _INLINE_BODY_BYTES and kind is CompletionRequest:  # a template is a program, and takes any time
        specs = asked.specs(served, limits)
    else:
        threads = request.app.state.long_prompts if len(body) > _LONG_BODY_BYTES else None
        specs = await asyncio.get_running_loop().run_in_executor(threads, asked.specs, served, limits)
    completion = Completion(asked, served, specs, service.metrics)
    if not service.engine.submit(completion.generations):
        completion.generations.clear()
        raise ApiError(429, "queue_full", "The server's queue is full. Try again shortly, or raise serve.max_queue.")
    return completion


@routes.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    service = _authorized_service(request)
    return {"object": "list", "data": [_model_object(service, *entry) for entry in service.models.by_name.items()]}


@routes.get("/v1/models/{name:path}")
async def show_model(request: Request, name: str) -> dict[str, Any]:
    service = _authorized_service(request)
    return _model_object(service, name, _find(service.models, name))


@routes.put(codec.PATH)
async def receive_weights(request: Request) -> dict[str, Any]:
    service = _service(request)
    access.check_trainer(request, service.sync_token)
    try:
        megabytes, patience = service.settings.max_weights_megabytes, service.settings.read_timeout_seconds
        payload = await access.read_body(request, megabytes, "serve.max_weights_megabytes", patience)
        # Payloads are applied in the order in which they arrived whole, so an upload that stalls holds up no other.
        async with request.app.state.receiving:
            digest = request.headers.get(codec.DIGEST_HEADER)
            served = await asyncio.to_thread(build_preview, payload, digest, service.device, service.settings.precision)
            service.models.put(PREVIEW, served)
    except (UsageError, ApiError) as error:
        service.metrics.pushes.labels("refused").inc()
        log.warning("Refused weights from a trainer. %s", error)
        raise error if isinstance(error, ApiError) else ApiError(400, "invalid_weights", str(error)) from None
    service.metrics.pushes.labels("applied").inc()
    log.info("Serving %s.", served.label)
    return _model_object(service, PREVIEW, served)


@routes.get("/health")
async def health(request: Request) -> dict[str, str]:
    if not _service(request).engine.is_alive:
        raise ApiError(503, "engine_stopped", "The engine has stopped. Restart the server.")
    return {"status": "ok"}


@routes.get("/ready")
async def ready(request: Request) -> dict[str, str]:
    models = _service(request).models
    _find(models, models.default)
    return await health(request)


@routes.get("/metrics")
async def metrics(request: Request) -> Response:
    text = prometheus_client.generate_latest(_authorized_service(request).metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


def _serve_file(path: str, file: str, media_type: str) -> None:
    async def send() -> Response:
        content = (files(__package__) / "page" / file).read_bytes()
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    routes.get(path)(send)


_serve_file("/", "index.html", "text/html")
_serve_file("/page.css", "page.css", "text/css")
for script in ("page.js", "client.js", "chat.js"):
    _serve_file(f"/{script}", script, "text/javascript")
