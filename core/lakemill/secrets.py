"""Keeping secrets out of stored configs, logs and error messages."""

import re
from typing import Any

HIDDEN = "<hidden>"

_SECRET_KEY = re.compile(
    r"passw|secret|credential|webhook|authorization|jaas|(^|[._-])token$|(access|api|account)[._-]?key", re.I
)
_SECRET_IN_URI = re.compile(r"(://[^/\s:@]*:)([^/\s]+)(?=@)|([?&](?:password|token|secret)=)([^&\s]+)", re.I)
_SHORTEST_SCRUBBED = 6  # replacing every "admin" or "1234" would garble messages and point at the secret
_seen: set[str] = set()


def is_secret_key(key: str) -> bool:
    return bool(_SECRET_KEY.search(key))


def hide(value: Any, key: str = "") -> Any:
    """A copy of a JSON value without its secrets."""
    if isinstance(value, dict):
        return {name: hide(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [hide(item, key) for item in value]
    if value is not None and is_secret_key(key):
        return HIDDEN
    return _hide_in_uris(value) if isinstance(value, str) else value


def restore(hidden: Any, live: Any) -> Any:
    """Undo `hide`, taking each secret from the same place in `live`."""
    if isinstance(hidden, dict):
        return {key: restore(item, live.get(key) if isinstance(live, dict) else None) for key, item in hidden.items()}
    if isinstance(hidden, list):
        others = dict(enumerate(live)) if isinstance(live, list) else {}
        return [restore(item, others.get(index)) for index, item in enumerate(hidden)]
    return live if isinstance(hidden, str) and HIDDEN in hidden else hidden


def remember(value: Any, key: str = "") -> None:
    """Note the secrets in a config, so that `scrub` knows them when a library quotes one."""
    if isinstance(value, dict):
        for name, item in value.items():
            remember(item, str(name))
    elif isinstance(value, list):
        for item in value:
            remember(item, key)
    elif isinstance(value, str):
        found = [value] if is_secret_key(key) else [match[2] or match[4] for match in _SECRET_IN_URI.finditer(value)]
        _seen.update(secret for secret in found if len(secret) >= _SHORTEST_SCRUBBED)


def scrub(text: str) -> str:
    for secret in sorted(_seen, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _hide_in_uris(text)


def _hide_in_uris(text: str) -> str:
    return _SECRET_IN_URI.sub(lambda match: (match[1] or match[3]) + HIDDEN, text)


def without_login(url: str) -> str:
    return re.sub(r"://[^/]*@", "://", url)
