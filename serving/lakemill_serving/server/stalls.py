"""Closing connections on which a request's head never arrives whole. uvicorn would wait for ever."""

import asyncio
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol


def impatient_protocol(seconds: float) -> type[asyncio.Protocol]:
    """Make uvicorn's protocol with a time limit on all that a client sends while no route is reading it.

    That is a request's head, and the rest of a body that was refused. `access.read_body` times the other bodies.
    """

    class Impatient(AutoHTTPProtocol):  # type: ignore[valid-type, misc]
        _deadline: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:
            super().connection_made(transport)
            self._start_waiting()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            if self._is_answering():
                self._stop_waiting()
            else:
                self._start_waiting()

        def connection_lost(self, error: Any) -> None:
            self._stop_waiting()
            super().connection_lost(error)

        def _is_answering(self) -> bool:
            return self.cycle is not None and not self.cycle.response_complete

        def _start_waiting(self) -> None:
            # Later bytes do not put it off, or one byte now and then would hold the connection.
            self._deadline = self._deadline or self.loop.call_later(seconds, self.transport.close)

        def _stop_waiting(self) -> None:
            if self._deadline:
                self._deadline.cancel()
            self._deadline = None

    return Impatient
