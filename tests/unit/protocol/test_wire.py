import socket
from concurrent.futures import ThreadPoolExecutor

import grpc

from fedmdd_common.protocol.wire import reserve_loopback_address, split_address


def test_reserve_loopback_address_keeps_port_for_its_server():
    """Check that a reserved port is not assigned to other sockets, but a server can bind to it.

    An unreserved port goes to 1 in 7,000 later sockets, which would give about 100 collisions here.
    """
    ports = {split_address(reserve_loopback_address())[1] for _ in range(100)}
    assert len(ports) == 100
    for _ in range(7000):
        with socket.create_server(("127.0.0.1", 0)) as other_socket:
            assert other_socket.getsockname()[1] not in ports

    socket.create_server(("127.0.0.1", ports.pop())).close()
    server, port = grpc.server(ThreadPoolExecutor(1), options=[("grpc.so_reuseport", 0)]), ports.pop()
    assert server.add_insecure_port(f"127.0.0.1:{port}") == port
    server.start()
    server.stop(grace=None).wait()
