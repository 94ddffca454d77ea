"""Runs torchrun with a rendezvous that listens on one address. By itself it would listen on all of the host's."""

import signal
import socket

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import api
from torch.distributed.run import parse_args, run


def main() -> None:
    arguments = parse_args(None)
    stores = []
    if arguments.node_rank == 0:
        address = arguments.master_addr, arguments.master_port
        listener = socket.create_server(address, backlog=socket.SOMAXCONN).detach()
        # torchrun's own store is multi-tenant too, so it shares this one's server for as long as that lives.
        stores.append(dist.TCPStore(*address, is_master=True, multi_tenant=True, master_listen_fd=listener))  # type: ignore[attr-defined]
    # When a rank dies, torchrun ends the others with this signal. They would outlast SIGTERM.
    api._get_default_signal = lambda: signal.SIGINT
    run(arguments)


if __name__ == "__main__":
    main()
