"""What the mock Kafka cluster lacks, put in front of it: TLS and SASL, a topic's settings, and compacted markers."""

import socket
import socketserver
import ssl
import struct
import subprocess
import threading
from contextlib import contextmanager, suppress

import crc32c

from support.kafka import COMMIT_MARKER

_API_VERSIONS, _HANDSHAKE, _AUTHENTICATE, _REFUSED = 18, 17, 36, 58
_DESCRIBE_CONFIGS = 32


def _receive(stream):
    size = stream.read(4)
    return stream.read(struct.unpack(">i", size)[0]) if size else None


def _framed(message):
    return struct.pack(">i", len(message)) + message


def secure_gateway(mock, folder, user, password):
    return sasl_gateway(mock, folder, "PLAIN", lambda request: request.endswith(f"\0{user}\0{password}".encode()))


@contextmanager
def sasl_gateway(mock, folder, mechanism, accepts, greeting=b""):
    """Yields the gateway's address and its certificate. `accepts` is given each request to authenticate."""
    certificate, key = folder / "broker.pem", folder / "broker.key"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=broker -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    host, port = mock.servers.split(":")

    def relay(client, broker):
        requests, answers, known = client.makefile("rb"), broker.makefile("rb"), False
        while request := _receive(requests):
            api, version, correlation = struct.unpack(">hh4s", request[:8])
            if api == _HANDSHAKE:
                answer = correlation + struct.pack(">hih", 0, 1, len(mechanism)) + mechanism.encode()
            elif api == _AUTHENTICATE:
                known = accepts(request)
                status = struct.pack(">hh", 0 if known else _REFUSED, -1)
                answer = correlation + status + _framed(greeting) + bytes(8 * version)
            elif known or api == _API_VERSIONS:
                broker.sendall(_framed(request))
                answer = _receive(answers)
            else:
                return
            client.sendall(_framed(answer))

    def handle(connection, *_):
        with (
            suppress(OSError, TypeError),
            tls.wrap_socket(connection, server_side=True) as client,
            socket.create_connection((host, int(port))) as broker,
        ):
            relay(client, broker)

    with _in_front_of(mock, handle) as address:
        yield address, certificate


def describing_gateway(mock, topic, settings):
    """Yields the address of a gateway that answers DescribeConfigs, version 2, with what `settings` then holds."""

    def string(text):
        return struct.pack(">h", len(text)) + text.encode()

    def described():
        entries = b"".join(
            string(key) + string(value) + struct.pack(">?b?i", 0, 5, 0, 0) for key, value in settings.items()
        )
        return struct.pack(">iihhb", 0, 1, 0, -1, 2) + string(topic) + struct.pack(">i", len(settings)) + entries

    def reply(request, ask_broker):
        api, version, correlation = struct.unpack(">hh4s", request[:8])
        if api == _DESCRIBE_CONFIGS:
            assert version == 2
            return correlation + described()
        answer = ask_broker()
        if api == _API_VERSIONS and version < 3:
            count, offered = struct.unpack(">i", answer[6:10])[0], struct.pack(">hhh", _DESCRIBE_CONFIGS, 2, 2)
            return answer[:6] + struct.pack(">i", count + 1) + offered + answer[10:]
        return answer

    return _plain_gateway(mock, reply)


def compacting_gateway(mock):
    """Yields the address of a gateway that takes the record out of each commit marker's batch, as compaction does.

    The mock would not store such a batch. The spare bytes become the start of a batch that the fetch has cut short.
    """
    empty = COMMIT_MARKER[:36] + struct.pack(">i", 0)
    cut_short = struct.pack(">qi", 0, 1 << 30).ljust(len(COMMIT_MARKER) - len(empty), b"\2")

    def reply(request, ask_broker):
        before, marker, after = ask_broker().partition(COMMIT_MARKER)
        header = struct.pack(">iibI", len(empty) + 9, 0, 2, crc32c.crc32c(empty))
        return before[: -len(header)] + header + empty + cut_short + after if marker else before

    return _plain_gateway(mock, reply)


def _plain_gateway(mock, reply):
    host, port = mock.servers.split(":")

    def handle(client, *_):
        def ask_broker():
            broker.sendall(_framed(request))
            return _receive(answers)

        with suppress(OSError, TypeError, AttributeError), socket.create_connection((host, int(port))) as broker:
            requests, answers = client.makefile("rb"), broker.makefile("rb")
            while request := _receive(requests):
                client.sendall(_framed(reply(request, ask_broker)))

    return _in_front_of(mock, handle)


@contextmanager
def _in_front_of(mock, handle):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle) as gateway:
        gateway.daemon_threads = True
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        mock.advertise(gateway.server_address[1])
        try:
            yield f"127.0.0.1:{gateway.server_address[1]}"
        finally:
            gateway.shutdown()
