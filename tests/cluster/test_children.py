import socket

from rl_core.cluster.children import free_port


def test_no_port_is_handed_out_twice_and_a_server_can_take_each():
    ports = [free_port() for _ in range(600)]  # Ports that are merely closed repeat about once in 120.
    assert len(set(ports)) == len(ports)
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()
