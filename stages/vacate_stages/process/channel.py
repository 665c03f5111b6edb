"""Whole messages, with descriptors, between two of our own processes."""

import _socket
import array
import errno
import os
import pickle
import select
import socket
from collections.abc import Iterable, Sequence
from typing import Any

from .descriptors import adopt, in_memory

_LARGEST_PACKET = 60_000
_MOST_DESCRIPTORS = 250
_LONGEST_WAIT = 86_400.0  # poll counts milliseconds in 32 bits
_IN_A_FILE = b"file"  # a pickle never starts like this
_ROOM_FOR_DESCRIPTORS = socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS)


class _BorrowedSocket(_socket.socket):
    def __del__(self) -> None:
        """It must not close its descriptor, whose number may be another file's by then."""


class Channel:
    """One end of a packet socket. Packets keep the messages of threads and forks apart."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self.descriptor = adopt(fd)
        self._socket = _BorrowedSocket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fd)
        self._socket.setblocking(True)  # whatever the user gave to socket.setdefaulttimeout

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls(one.detach()), cls(other.detach())

    def fileno(self) -> int:
        return self.descriptor.fd

    def close(self) -> None:
        self.descriptor.close()

    def send(self, message: object, fds: Sequence[int] = ()) -> bool:
        """Send a message; False if nobody is left to read it."""
        if not self.descriptor.intact():
            return False
        packet = pickle.dumps(message)
        if len(packet) <= _LARGEST_PACKET:
            return self._send(packet, fds)
        with open(in_memory("vacate-message"), "w+b") as file:
            file.write(packet)
            file.flush()
            return self._send(_IN_A_FILE, [*fds, file.fileno()])

    def receive(self) -> tuple[Any, list[int]]:
        """Wait for a message and its descriptors. The message is None once the other end is closed."""
        if not self.descriptor.intact():
            return None, []
        wanted = _LARGEST_PACKET, _ROOM_FOR_DESCRIPTORS, socket.MSG_CMSG_CLOEXEC
        try:
            packet, extras, flags, _ = self._socket.recvmsg(*wanted)
        except ConnectionResetError:  # the other end died with messages unread; what it had sent is still here
            packet, extras, flags, _ = self._socket.recvmsg(*wanted)
        fds = [fd for _, _, data in extras for fd in array.array("i", data)]
        if flags & _socket.MSG_CTRUNC:  # the kernel drops the descriptors that we have no room for
            for fd in fds:
                os.close(fd)
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if packet == _IN_A_FILE:
            with open(fds.pop(), "rb") as file:
                file.seek(0)
                packet = file.read()
        return (pickle.loads(packet) if packet else None), fds

    def _send(self, packet: bytes, fds: Sequence[int]) -> bool:
        extras = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        try:
            self._socket.sendmsg([packet], extras, socket.MSG_NOSIGNAL)
        except ConnectionError:
            return False
        return True


def readable(fds: Iterable[int], timeout: float | None) -> set[int]:
    """Wait until some of `fds` can be read or are closed at the other end. Negative ones are ignored."""
    poller = select.poll()
    for fd in fds:
        if fd >= 0:
            poller.register(fd, select.POLLIN)
    return {fd for fd, _ in poller.poll(None if timeout is None else min(max(0.0, timeout), _LONGEST_WAIT) * 1000)}
