"""The program that bench/capture.py times. Each line asks for a sample. With arguments it is the server."""

import select
import socket
import statistics
import subprocess
import sys
import threading
import time
from contextlib import suppress

CONNECTIONS = 300
RAMP, SECONDS = 0.3, 1.0
BLOCK = 1 << 20


def connect(style):
    """The median, in milliseconds, for a connection on loopback."""
    took = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        for _ in range(CONNECTIONS):
            with socket.socket() as sock:
                sock.setblocking(style == "blocking")
                began = time.perf_counter()
                sock.connect_ex(address)
                if style != "blocking":
                    select.select([], [sock], [])
                    assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == 0
                    sock.getpeername()
                took.append(time.perf_counter() - began)
                server.accept()[0].close()
    return statistics.median(took) * 1000


def move(sock, sending, seconds):
    """MB/s."""
    block, moved, began = bytearray(BLOCK), 0, time.perf_counter()
    while (took := time.perf_counter() - began) < seconds:
        if not (count := sock.send(block) if sending else sock.recv_into(block)):
            raise ConnectionError("the stream ended")
        moved += count
    return moved / took / 1e6


def bulk(direction, host, port, by_forward):
    if int(by_forward):
        host, port = subprocess.check_output(["jumpd", "forward", host, port], text=True).split(":")
    with socket.create_connection((host, int(port))) as sock:
        sock.sendall(direction[0].encode())
        move(sock, direction == "up", RAMP)
        return move(sock, direction == "up", SECONDS)


def serve(host, port):
    def handle(sock):
        with sock, suppress(OSError):
            move(sock, sock.recv(1) == b"d", float("inf"))

    server = socket.create_server((host, int(port)))
    print("listening", flush=True)
    while True:
        threading.Thread(target=handle, args=[server.accept()[0]], daemon=True).start()


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(*sys.argv[1:])
    for line in sys.stdin:
        name, *arguments = line.split()
        print({"connect": connect, "bulk": bulk}[name](*arguments), flush=True)
