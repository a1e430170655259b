"""Short connections, each with one request and one reply: `short_client.py HOST PORT AT_ONCE SECONDS`.

It prints how many ended in a second. With only a host and a port it is the server.
"""

import select
import socket
import sys
import time

RAMP = 0.5


def serve(address):
    server, poller, open_now = socket.create_server(address, backlog=1024), select.epoll(), {}
    poller.register(server, select.EPOLLIN)
    print("listening", flush=True)
    while True:
        for fd, _ in poller.poll():
            if fd == server.fileno():
                sock = server.accept()[0]
                open_now[sock.fileno()] = sock
                poller.register(sock, select.EPOLLIN)
                continue
            try:
                if open_now[fd].send(open_now[fd].recv(64)):
                    continue
            except OSError:
                pass
            open_now.pop(fd).close()


def ask(address, at_once, seconds):
    poller, open_now, ended, began = select.epoll(), {}, 0, time.perf_counter() + RAMP
    while (now := time.perf_counter()) < began + seconds:
        while len(open_now) < at_once:
            sock = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            sock.connect_ex(address)
            open_now[sock.fileno()] = sock
            poller.register(sock, select.EPOLLOUT)
        for fd, events in poller.poll(10):
            if events & select.EPOLLOUT:
                open_now[fd].send(b"ping")
                poller.modify(fd, select.EPOLLIN)
            else:
                with open_now.pop(fd) as sock:
                    assert sock.recv(64) == b"ping"
                ended += now >= began
    print(ended / (now - began))


if __name__ == "__main__":
    host, port, *load = sys.argv[1:]
    ask((host, int(port)), *map(int, load)) if load else serve((host, int(port)))
