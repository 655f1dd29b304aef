"""Putting the server together, and running it until it is told to stop."""

import logging
import os
import socket
from contextlib import suppress

import transformers
import uvicorn

from lakemill.config import Config
from lakemill.config.serving import Serve, Sync, serve_settings, sync_token
from lakemill.errors import UsageError
from lakemill.registry.registry import CHALLENGER, CHAMPION, Registry
from lakemill.storage.home import Home
from lakemill_serving.devices import best_device
from lakemill_serving.loading import load_model
from lakemill_serving.server.access import is_loopback
from lakemill_serving.server.app import Service, build_app
from lakemill_serving.server.engine import Engine
from lakemill_serving.server.following import Follower
from lakemill_serving.server.metrics import Metrics
from lakemill_serving.server.served import PREVIEW, ServedModel, ServedModels
from lakemill_serving.server.stalls import impatient_protocol

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 60  # for requests in flight, after SIGTERM


def serve(ref: str, config: Config | None, host: str, port: int) -> None:
    if not is_loopback(host) and not serve_settings(config.serve if config else Serve()).api_key:
        raise UsageError(
            f'On "{host}", other machines could reach the server, so it needs an API key. '
            "Set LAKEMILL_SERVE_API_KEY, or serve.api_key in the config."
        )
    with bind(host, port) as listener:  # first, so that a port in use does not cost the wait for a model
        service = assemble(ref, config)
        shown = f"[{host}]" if ":" in host else host
        url = f"http://{shown}:{listener.getsockname()[1]}"
        log.info("Try a prompt at %s, or give an OpenAI client the base URL %s/v1.", url, url)
        log.info("Weight sync is %s.", "on" if service.sync_token else "off: LAKEMILL_SYNC_TOKEN is not set")
        with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has drained
            http_server(service).run([listener])


def assemble(ref: str, config: Config | None) -> Service:
    """Build the server's parts. An alias is followed once the server runs; any other model is loaded now."""
    settings = serve_settings(config.serve if config else Serve())
    token = sync_token(config.sync if config else Sync())
    if token and token == settings.api_key:
        raise UsageError("The sync token equals the API key, so any client could replace preview. Use two secrets.")
    if ref == PREVIEW and not token:
        raise UsageError("preview comes from weight sync, which is off. Set LAKEMILL_SYNC_TOKEN to turn it on.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    device, aliases = best_device(), (CHAMPION, CHALLENGER) if ref == CHAMPION else (ref,)
    models = ServedModels(ref, (*aliases, PREVIEW))
    metrics, follower = Metrics(models), None
    registry = Registry(Home.open(config, create=False)) if config and ref != PREVIEW else None
    if registry and _is_alias(ref, registry):
        follower = Follower(registry, aliases, models, metrics, device, settings.precision)
    elif ref != PREVIEW:
        loaded = load_model(ref, config, device=device, precision=settings.precision)
        models.erased = frozenset([loaded.version] if loaded.erased and loaded.version else [])
        models.put(ref, ServedModel.of(loaded, f"{config.name}:{loaded.version}" if config and loaded.version else ref))
    engine = Engine(settings.max_batch, settings.max_queue, metrics)
    return Service(settings, token, device, models, metrics, engine, follower)


def _is_alias(ref: str, registry: Registry) -> bool:
    if ref in (CHAMPION, CHALLENGER):
        return True
    return not ("/" in ref or ref.isdecimal() or os.path.isdir(ref)) and registry.by_alias(ref) is not None


def bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise UsageError(f"Cannot listen on {host}, port {port}: {cause}. Use another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it: a token leaves at once
    return listener


def http_server(service: Service) -> uvicorn.Server:
    config = uvicorn.Config(
        build_app(service),
        log_level="warning",
        access_log=False,
        server_header=False,
        ws="none",
        http=impatient_protocol(service.settings.read_timeout_seconds),
        timeout_keep_alive=75,  # longer than clients and load balancers keep theirs, or a reused connection can break
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    return uvicorn.Server(config)
