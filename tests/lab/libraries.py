"""`libraries.py NAME PORT KEY TARGET_PORT`: copies stdin and stdout through a jump host on loopback."""

import ctypes
import os
import socket
import sys
import threading


def with_paramiko(port, key, target_port):
    import paramiko

    transport = paramiko.Transport(("127.0.0.1", port))
    transport.connect(username="jumpd", pkey=paramiko.Ed25519Key.from_private_key_file(key))
    channel = transport.open_channel("direct-tcpip", ("127.0.0.1", target_port), ("127.0.0.1", 0))

    def send():
        while data := os.read(0, 1 << 16):
            channel.sendall(data)
        channel.shutdown_write()

    threading.Thread(target=send, daemon=True).start()
    while data := channel.recv(1 << 16):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def with_libssh2(port, key, target_port):
    """It blocks, so it takes turns: each piece of stdin is sent, and then read back from an echo server."""
    lib, pointer, size = ctypes.CDLL("libssh2.so.1"), ctypes.c_void_p, ctypes.c_size_t
    lib.libssh2_session_init_ex.restype = lib.libssh2_channel_direct_tcpip_ex.restype = pointer
    sock = socket.create_connection(("127.0.0.1", port))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    assert lib.libssh2_init(0) == 0
    session = pointer(lib.libssh2_session_init_ex(None, None, None, None))
    assert lib.libssh2_session_handshake(session, sock.fileno()) == 0
    assert lib.libssh2_userauth_publickey_fromfile_ex(session, b"jumpd", 5, None, key.encode(), b"") == 0
    channel = pointer(
        lib.libssh2_channel_direct_tcpip_ex(session, b"127.0.0.1", target_port, b"localhost", 1)
    )
    buffer = ctypes.create_string_buffer(1 << 14)
    while data := os.read(0, len(buffer)):
        assert lib.libssh2_channel_write_ex(channel, 0, data, size(len(data))) == len(data)
        missing = len(data)
        while missing:
            if (count := lib.libssh2_channel_read_ex(channel, 0, buffer, size(missing))) <= 0:
                sys.exit(1)
            missing -= sys.stdout.buffer.write(buffer.raw[:count])
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    name, port, key, target_port = sys.argv[1:]
    {"paramiko": with_paramiko, "libssh2": with_libssh2}[name](int(port), key, int(target_port))
