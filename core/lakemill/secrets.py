"""Keeping secrets out of stored configs, logs and error messages."""

import logging
import re
from collections.abc import Iterator
from typing import Any

log = logging.getLogger(__name__)

HIDDEN = "<hidden>"

_SECRET_KEY = re.compile(
    r"passw|secret|credential|webhook|authorization|jaas|(^|[._-])token$|(access|api|account)[._-]?key", re.I
)
_SECRET_IN_URI = re.compile(r"(://[^/\s:@]*:)([^/\s]+)(?=@)|([?&](?:password|token|secret)=)([^&\s]+)", re.I)
_ADDRESS_KEY = re.compile(r"(ur[il]s?|endpoint|servers?|master|host(name)?|port|proxy|region|user(name)?)$", re.I)
_SHORTEST_SCRUBBED = 6  # replacing every "admin" or "1234" would garble messages and point at the secret
_seen: set[str] = set()


def is_secret_key(key: str) -> bool:
    return bool(_SECRET_KEY.search(key))


def hide(value: Any, key: str = "") -> Any:
    """Return a copy of a JSON value without its secrets."""
    if isinstance(value, dict):
        return {name: hide(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [hide(item, key) for item in value]
    if value is not None and is_secret_key(key):
        return HIDDEN
    return _hide_in_uris(value) if isinstance(value, str) else value


def restore(hidden: dict[str, Any], live: dict[str, Any]) -> dict[str, Any]:
    """Undo `hide` on a stored config, with the secrets of the config as it is now.

    A secret comes only from the section, or the source, of the same name, and only while that names the same servers
    and user. Otherwise it is withheld with a warning, so that only a stage that needs it fails.
    """
    restored = {}
    for key, section in hidden.items():
        if isinstance(section, list) and all(isinstance(item, dict) and "name" in item for item in section):
            named = {item["name"]: item for item in live.get(key) or ()}
            restored[key] = [
                _restore_owner(item, named.get(item["name"]), f'{key}["{item["name"]}"]') for item in section
            ]
        else:
            restored[key] = _restore_owner(section, live.get(key), key)
    return restored


def _restore_owner(hidden: Any, live: Any, name: str) -> Any:
    """Restore one section or source."""
    same_servers = dict(_addresses(hidden, "")) == dict(_addresses(hide(live), ""))

    def fill(stored: Any, now: Any, place: str) -> Any:
        if isinstance(stored, dict):
            filled = {
                key: fill(item, now.get(key) if isinstance(now, dict) else None, f"{place}.{key}")
                for key, item in stored.items()
            }
            return {key: item for key, item in filled.items() if item is not None or stored[key] is None}
        if isinstance(stored, list):
            others = dict(enumerate(now)) if isinstance(now, list) else {}
            return [fill(item, others.get(index), place) for index, item in enumerate(stored)]
        if not isinstance(stored, str) or HIDDEN not in stored:
            return stored
        # A URI with a password in it says itself where that goes.
        if (same_servers and now is not None) if stored == HIDDEN else hide(now) == stored:
            return now
        log.warning(
            "This run goes on without the secret in %s: the config no longer has it for the same server and user as "
            "when the run began. If a stage needs it, undo that change or start a new run.",
            place,
        )
        return None if stored == HIDDEN else stored  # without its URI, a section would fall back to another store

    return fill(hidden, live, name)


def _addresses(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield the settings that say where a section's secrets go, and as whom."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _addresses(item, f"{key}.{name}")
    elif value is not None and _ADDRESS_KEY.search(key):
        yield key, value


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
