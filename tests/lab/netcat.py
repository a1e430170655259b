"""`netcat.py HOST PORT`: a ProxyCommand that needs no other program."""

import os
import socket
import sys
import threading

COMMAND = f"{sys.executable} -IS {__file__}"


def main(host, port):
    sock = socket.create_connection((host, port))

    def send():
        while data := os.read(0, 1 << 16):
            sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)

    threading.Thread(target=send, daemon=True).start()
    while data := sock.recv(1 << 16):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
