"""Who may call, and how much they may send."""

import asyncio
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request

from lakemill_serving.server.errors import DISCONNECTED, ApiError

_LEAST_BYTES_A_SECOND = 1000


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_client(request: Request, api_key: str | None) -> None:
    """Refuse a request without the API key or, if the server has none, one that is not addressed to loopback."""
    if api_key:
        if not _has_bearer_token(request, api_key):
            raise ApiError(401, "invalid_api_key", "The API key is missing or wrong. Send it as a bearer token.")
        return
    # Loopback keeps out other machines, but not other sites' pages in a browser on this one.
    addresses = (f"//{request.headers.get('host', '')}", request.headers.get("origin", "//localhost"))
    if not all(is_loopback(_host(address)) for address in addresses):
        raise ApiError(
            403,
            "local_only",
            "Without an API key, this server answers only under a loopback name, and not to other sites' pages. "
            "Use 127.0.0.1, or set LAKEMILL_SERVE_API_KEY.",
        )


def check_trainer(request: Request, token: str | None) -> None:
    if not token:
        raise ApiError(403, "sync_is_off", "Weight sync is off. Start the server with LAKEMILL_SYNC_TOKEN set.")
    if not _has_bearer_token(request, token):
        raise ApiError(401, "invalid_sync_token", "The sync token is missing or wrong. Use the server's sync.token.")


async def read_body(request: Request, megabytes: float, setting: str, patience: float) -> bytes:
    """Read a body of up to `megabytes`. It may pause, or fall behind the least rate, for `patience` seconds."""
    limit = int(megabytes * 1e6)
    too_large = ApiError(413, "body_too_large", f"The body is over {limit:,} bytes. Send less, or raise {setting}.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    clock = asyncio.get_running_loop().time
    pieces, size, began = [], 0, clock()
    try:
        async with asyncio.timeout(patience) as timeout:
            async for piece in request.stream():
                pieces.append(piece)
                size += len(piece)
                if size > limit:
                    raise too_large
                timeout.reschedule(patience + min(clock(), began + size / _LEAST_BYTES_A_SECOND))
    except TimeoutError:
        raise ApiError(
            408, "request_timeout", "The body stalled. Send it again, or raise serve.read_timeout_seconds."
        ) from None
    except ClientDisconnect:
        raise ApiError(DISCONNECTED, "disconnected", "The body was cut short.") from None
    return b"".join(pieces)


def _has_bearer_token(request: Request, secret: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), secret.encode())


def _host(address: str) -> str:
    try:
        return urlsplit(address).hostname or ""
    except ValueError:
        return ""
