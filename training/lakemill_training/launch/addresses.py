"""Where a node stands in its cluster: its index, node 0's address, and its own way to that address."""

import ipaddress
import os
import socket
import time
from dataclasses import dataclass

import psutil

from lakemill.errors import LakemillError, UsageError
from lakemill.orchestration.placement import RENDEZVOUS_PORT
from lakemill_training.launch.scheduled import MAIN_VARIABLE


@dataclass(frozen=True)
class NodeAddresses:
    """A node's index, node 0's address, and the address and interface by which this node reaches node 0."""

    index: int
    main: str
    address: str
    interface: str


def node_index() -> int:
    for name in ("JOB_COMPLETION_INDEX", "AWS_BATCH_JOB_NODE_INDEX"):
        if name in os.environ:
            return int(os.environ[name])
    raise UsageError("This program runs in a pod of an Indexed Job, or on a node of an AWS Batch job.")


def find_addresses(index: int, seconds: float) -> NodeAddresses:
    """Find node 0 and this node's route to it, waiting up to `seconds` for node 0 to be scheduled."""
    # Batch tells every node the main node's address, but for the main node itself.
    main = os.environ.get(MAIN_VARIABLE) or os.environ.get("AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS")
    family, main = _resolve(main, seconds) if main else (socket.AF_INET, private_address(_interfaces()))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((main, RENDEZVOUS_PORT))  # chooses a route, and sends nothing
        address = probe.getsockname()[0]
    return NodeAddresses(index, main, address, _interfaces()[address])


def private_address(interfaces: dict[str, str]) -> str:
    """Choose an address that other nodes can reach, which that of an ECS task's link-local ecs-eth0 is not."""
    for text in interfaces:
        address = ipaddress.ip_address(text)
        if address.version == 4 and not (address.is_loopback or address.is_link_local):
            return text
    raise LakemillError(f"This node has no address that others could reach. Set {MAIN_VARIABLE}.")


def _interfaces() -> dict[str, str]:
    """Each address of this machine, with its interface's name."""
    return {
        each.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family in (socket.AF_INET, socket.AF_INET6)
    }


def _resolve(host: str, seconds: float) -> tuple[socket.AddressFamily, str]:
    deadline = time.monotonic() + seconds
    while True:
        try:
            # Sorted, so that all nodes of a dual-stack cluster choose alike.
            family, _, _, _, address = min(socket.getaddrinfo(host, RENDEZVOUS_PORT, type=socket.SOCK_STREAM))
            return family, str(address[0])
        except socket.gaierror as error:
            if time.monotonic() > deadline:
                raise LakemillError(f"Cannot find node 0 at {host}: {error.strerror}. Check the DNS.") from None
            time.sleep(2)
