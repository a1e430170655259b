"""ssh's command line: how to split one, and that of the ssh which started this process."""

import os
import sys

# The options of ssh(1) that take a value.
_WITH_VALUE = "BDEFIJLOPQRSWbceilmopw"

MAX_WRAPPERS = 4
# An option's letter and its value, which is None for a plain flag.
Option = tuple[str, str | None]
# Marks where the destination stood among the options. ssh keeps the first user and port that it is given,
# and a destination may hold both.
_DESTINATION: Option = ("", None)


def split(arguments: list[str]) -> tuple[list[Option], list[str]]:
    """The options, and the destination with any command. As in ssh, options may follow the destination."""
    options: list[Option] = []
    places: list[str] = []
    rest = iter(arguments)
    for word in rest:
        if word == "--":
            places += rest
        elif word.startswith("-") and len(word) > 1:
            if places and _DESTINATION not in options:
                options.append(_DESTINATION)
            for index, letter in enumerate(word[1:], 2):
                if letter in _WITH_VALUE:
                    options.append((letter, word[index:] or next(rest, "")))
                    break
                options.append((letter, None))
        elif places:
            places += [word, *rest]
        else:
            places.append(word)
    return options, places


def join(options: list[Option], places: list[str]) -> list[str]:
    words: list[str] = []
    for letter, value in options:
        if letter:
            words += ["-" + letter] if value is None else ["-" + letter, value]
        else:
            words, places = words + places[:1], places[1:]
    return [*words, "--", *places]


def last(options: list[Option], letter: str) -> str | None:
    return dict(options).get(letter)


def sets_way(option: Option) -> bool:
    letter, value = option
    setting = (value or "").lstrip(' \t"').lower()
    return letter == "J" or (letter == "o" and setting.startswith(("proxyjump", "proxycommand")))


def split_hop(text: str) -> tuple[str, str, str]:
    """The user, the host and the port of `[user@]host[:port]`."""
    user, _, place = text.removeprefix("ssh://").rstrip("/").rpartition("@")
    host, colon, port = place.rpartition(":")
    return (user, host.strip("[]"), port) if colon and port.isdigit() else (user, place.strip("[]"), "")


def host_in(destination: str) -> str:
    return split_hop(destination)[1] if destination.startswith("ssh://") else destination.rpartition("@")[2]


def of_parent() -> list[str]:
    """The parent's program and arguments. ssh has its shell `exec` a ProxyCommand, so ssh is the parent."""
    return of_process(os.getppid())


def of_client() -> list[str]:
    """The same for the program at the other end of our stdin, past any wrapper that was given that too."""
    pid = os.getppid()
    for _ in range(MAX_WRAPPERS if sys.platform == "linux" else 0):
        if is_ssh(of_process(pid)) or os.readlink(f"/proc/{pid}/fd/0") != os.readlink("/proc/self/fd/0"):
            break
        with open(f"/proc/{pid}/stat", "rb") as file:
            pid = int(file.read().rpartition(b")")[2].split()[1])
    return of_process(pid)


def is_ssh(command: list[str]) -> bool:
    return os.path.basename(command[0]) == "ssh"


def of_process(pid: int) -> list[str]:
    if sys.platform == "darwin":
        return _on_macos(pid)
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        called, *arguments = os.fsdecode(file.read()).removesuffix("\0").split("\0")
    program = os.path.realpath(f"/proc/{pid}/exe") if os.access(f"/proc/{pid}/exe", os.X_OK) else ""
    # Some systems make `ssh` a link to a file of another name.
    renamed = is_ssh([called]) and not is_ssh([program])
    return [program if os.path.isfile(program) and not renamed else called, *arguments]


def _on_macos(pid: int) -> list[str]:
    """sysctl(3) gives the count of arguments, the program's path, padding, and then the arguments."""
    import ctypes

    name = (ctypes.c_int * 3)(1, 49, pid)  # CTL_KERN, KERN_PROCARGS2
    data = ctypes.create_string_buffer(os.sysconf("SC_ARG_MAX"))
    size = ctypes.c_size_t(len(data))
    if ctypes.CDLL(None, use_errno=True).sysctl(name, 3, data, ctypes.byref(size), None, ctypes.c_size_t(0)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    count = int.from_bytes(data.raw[:4], sys.byteorder)
    program, _, rest = os.fsdecode(data.raw[4 : size.value]).partition("\0")
    return [program, *rest.lstrip("\0").split("\0")[1:count]]
