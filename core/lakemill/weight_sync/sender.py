"""Pushing weights to a server from a background thread. The newest weights win, and no failure reaches the caller."""

import threading
from collections.abc import Callable

import httpx

from lakemill import secrets
from lakemill.weight_sync import codec

_TIMEOUT = httpx.Timeout(300, connect=5)  # the server loads the model before it answers
_PIECE_BYTES = 1 << 20


class Sender:
    """Pushes payloads to one server. Its thread calls `note` whenever pushes begin to work or to fail."""

    def __init__(self, url: str, token: str, note: Callable[[str], None]) -> None:
        self._url, self._token, self._note = secrets.without_login(url).rstrip("/"), token, note
        self._changed = threading.Condition()
        self._waiting: tuple[int, Callable[[], bytes]] | None = None
        self._busy = False
        self._problem: str | None = ""  # of the last push; None if it worked

    def offer(self, step: int, encode: Callable[[], bytes]) -> None:
        """Queue a step's weights and return at once. They replace any that are still waiting to be sent."""
        with self._changed:
            self._waiting = step, encode
            if not self._busy:
                self._busy = True
                threading.Thread(target=self._drain, name="weight-sync", daemon=True).start()

    def flush(self, seconds: float) -> bool:
        """Wait for what was offered to be delivered or refused. False if the time ran out first."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._busy, seconds)

    def _drain(self) -> None:
        while True:
            with self._changed:
                if self._waiting is None:
                    self._busy = False
                    self._changed.notify_all()
                    return
                (step, encode), self._waiting = self._waiting, None
            try:
                problem = self._push(encode())
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
            self._report(step, problem)

    def _push(self, payload: bytes) -> str | None:
        headers = {
            "Authorization": f"Bearer {self._token}",
            "Content-Type": "application/octet-stream",
            "Content-Length": str(len(payload)),
            codec.DIGEST_HEADER: codec.digest(payload),
        }
        # Given the whole, httpx copies what remains of it after every write.
        pieces = (payload[start : start + _PIECE_BYTES] for start in range(0, len(payload), _PIECE_BYTES))
        response = httpx.put(self._url + codec.PATH, content=pieces, headers=headers, timeout=_TIMEOUT)
        if response.is_success:
            return None
        try:
            return str(response.json()["error"]["message"])[:500]
        except (ValueError, KeyError, TypeError):
            return f"HTTP {response.status_code}"

    def _report(self, step: int, problem: str | None) -> None:
        if problem == self._problem:
            return
        self._problem = problem
        if problem is None:
            self._note(f"{self._url} serves the weights of step {step} as preview.")
        else:
            cause = problem.replace(self._token, secrets.HIDDEN).rstrip(".")
            self._note(f"Could not push step {step} to {self._url}: {cause}. Training goes on, and keeps trying.")
