"""What the mock Kafka cluster lacks, put in front of it: TLS and SASL, and a topic's settings."""

import socket
import socketserver
import ssl
import struct
import subprocess
import threading
from contextlib import contextmanager, suppress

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

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle) as gateway:
        gateway.daemon_threads = True
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        mock.advertise(gateway.server_address[1])
        try:
            yield f"127.0.0.1:{gateway.server_address[1]}", certificate
        finally:
            gateway.shutdown()


@contextmanager
def describing_gateway(mock, topic, settings):
    """Yields the address of a gateway that answers DescribeConfigs, version 2, with what `settings` then holds."""
    host, port = mock.servers.split(":")

    def string(text):
        return struct.pack(">h", len(text)) + text.encode()

    def described():
        entries = b"".join(
            string(key) + string(value) + struct.pack(">?b?i", 0, 5, 0, 0) for key, value in settings.items()
        )
        return struct.pack(">iihhb", 0, 1, 0, -1, 2) + string(topic) + struct.pack(">i", len(settings)) + entries

    def handle(client, *_):
        with suppress(OSError, TypeError), socket.create_connection((host, int(port))) as broker:
            requests, answers = client.makefile("rb"), broker.makefile("rb")
            while request := _receive(requests):
                api, version, correlation = struct.unpack(">hh4s", request[:8])
                if api == _DESCRIBE_CONFIGS:
                    assert version == 2
                    answer = correlation + described()
                else:
                    broker.sendall(_framed(request))
                    answer = _receive(answers)
                if api == _API_VERSIONS and version < 3:
                    count, offered = struct.unpack(">i", answer[6:10])[0], struct.pack(">hhh", _DESCRIBE_CONFIGS, 2, 2)
                    answer = answer[:6] + struct.pack(">i", count + 1) + offered + answer[10:]
                client.sendall(_framed(answer))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle) as gateway:
        gateway.daemon_threads = True
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        mock.advertise(gateway.server_address[1])
        try:
            yield f"127.0.0.1:{gateway.server_address[1]}"
        finally:
            gateway.shutdown()
