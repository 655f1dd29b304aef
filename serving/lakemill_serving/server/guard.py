"""Who may call, and how much they may send."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request

from lakemill_serving.server.errors import DISCONNECTED, ApiError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_client(request: Request, api_key: str | None) -> None:
    if api_key:
        if not _bears(request, api_key):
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
    if not _bears(request, token):
        raise ApiError(401, "invalid_sync_token", "The sync token is missing or wrong. Use the server's sync.token.")


async def read_body(request: Request, megabytes: float, setting: str) -> bytes:
    limit = int(megabytes * 1e6)
    too_large = ApiError(413, "body_too_large", f"The body is over {limit:,} bytes. Send less, or raise {setting}.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    pieces, size = [], 0
    try:
        async for piece in request.stream():
            pieces.append(piece)
            size += len(piece)
            if size > limit:
                raise too_large
    except ClientDisconnect:
        raise ApiError(DISCONNECTED, "disconnected", "The body was cut short.") from None
    return b"".join(pieces)


def _bears(request: Request, secret: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), secret.encode())


def _host(address: str) -> str:
    try:
        return urlsplit(address).hostname or ""
    except ValueError:
        return ""
