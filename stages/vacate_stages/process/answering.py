"""Let a Python process of a stage answer the monitor's questions about its own GPU memory.

It costs no thread and no descriptor. The monitor listens on a socket and sends SIGURG, which a program that has
no handler ignores. Ours runs in the main thread, so a process that is inside a long C call does not answer.
Any Python that a stage starts imports this, so it uses the standard library only.
"""

import _socket
import contextlib
import os
import signal
import struct

from ..frameworks.holdings import Holdings

SIGNAL = signal.SIGURG
QUESTION = struct.Struct("16sq40s")  # a verb, a size and a device's UUID
ANSWER = struct.Struct("q")  # negative if it cannot be done
_PATIENCE = 10.0


def address(pid: int) -> str:
    return f"\0vacate/{pid}"


def peer_of(connection: _socket.socket) -> tuple[int, int]:
    """The PID and user at the other end."""
    pid, user, _ = struct.unpack("iII", connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12))
    return pid, user


def install() -> None:
    if signal.getsignal(SIGNAL) is signal.SIG_DFL:
        with contextlib.suppress(ValueError):  # in a subinterpreter
            signal.signal(SIGNAL, _answer)


def _answer(*_: object) -> None:
    """It imports nothing, since the code that it has interrupted may be importing, or walking `sys.modules`."""
    with contextlib.suppress(Exception):  # it must never reach the code that it has interrupted
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        with contextlib.closing(connection):
            connection.settimeout(_PATIENCE)
            connection.connect(address(os.getpid()))
            if peer_of(connection)[1] not in (0, os.getuid(), os.geteuid()):
                return
            with contextlib.closing(Holdings()) as holdings:
                while question := connection.recv(QUESTION.size):
                    verb, size, device = QUESTION.unpack(question)
                    answer = holdings.do(verb.rstrip(b"\0").decode(), device.rstrip(b"\0").decode(), size)
                    connection.send(ANSWER.pack(-1 if answer is None else answer), _socket.MSG_NOSIGNAL)
