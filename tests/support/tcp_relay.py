"""A TCP relay on loopback that can limit bandwidth and act as an HTTP proxy."""

import socket
import threading
import time
from contextlib import suppress
from typing import Self

from fedmdd_common.protocol.wire import split_address


class TcpRelay:
    """A relay that listens at `address` and forwards every connection to `target`.

    Set `rate` to limit each direction to that many bytes per second. With `connect_handler` it is an HTTP
    proxy: the handler takes the text of the CONNECT request and returns the HTTP status.
    """

    def __init__(self, target, connect_handler=None):
        self.rate, self.connection_count = None, 0
        self._target, self._connect_handler = split_address(target), connect_handler
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._handle_connection, args=self._listener.accept()[:1], daemon=True
                ).start()

    def _handle_connection(self, client_socket):
        self.connection_count += 1
        with suppress(OSError), client_socket, socket.socket() as target_socket:
            if self._connect_handler:
                status = self._connect_handler(client_socket.recv(4096).decode())
                client_socket.sendall(f"HTTP/1.1 {status} Test proxy\r\n\r\n".encode())
                if status != 200:
                    return
            target_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
            target_socket.connect(self._target)
            for endpoint in (client_socket, target_socket):
                endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(
                target=self._forward_stream, args=(client_socket, target_socket), daemon=True
            ).start()
            self._forward_stream(target_socket, client_socket)

    def _forward_stream(self, source, sink):
        """Copy bytes from `source` to `sink` until either closes, then shut down both sockets."""
        with suppress(OSError):
            while chunk := source.recv(4096):
                time.sleep(len(chunk) / self.rate if self.rate else 0)
                sink.sendall(chunk)
        for endpoint in (source, sink):
            with suppress(OSError):
                endpoint.shutdown(socket.SHUT_RDWR)
