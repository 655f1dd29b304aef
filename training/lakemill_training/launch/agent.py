"""torchrun for one node of several. Usage: agent INDEX MAIN_ADDRESS TORCHRUN_ARGUMENT..."""

import socket
import sys

from torch.distributed import DistNetworkError, DistStoreError, TCPStore, run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from lakemill.orchestration.placement import RENDEZVOUS_PORT


def _host_store(address: str) -> TCPStore:
    """Host the rendezvous store on one address.

    Left to itself, torch would listen on every interface. torchrun shares a store that is already on its port.
    """
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    descriptor = socket.create_server((address, RENDEZVOUS_PORT), family=family).detach()
    return TCPStore(
        address, RENDEZVOUS_PORT, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=descriptor
    )


def main() -> None:
    index, address, *arguments = sys.argv[1:]
    store = _host_store(address) if index == "0" else None
    try:
        run.run(run.parse_args(arguments))
    except ChildFailedError as error:
        for failure in error.failures.values():
            print(f"exitcode: {failure.exitcode} (pid: {failure.pid})", flush=True)  # in torchrun's words
        sys.exit(1)
    except (DistNetworkError, DistStoreError) as error:
        sys.exit(
            f"The nodes did not all meet at {address}, port {RENDEZVOUS_PORT}. Check that they can reach each other, "
            f"or raise cluster.start_minutes. {str(error).splitlines()[0]}"
        )
    finally:
        del store


if __name__ == "__main__":
    main()
