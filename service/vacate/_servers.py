"""`vacate.server`: a program that serves for the length of a block, as a session."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace, TracebackType
from typing import Any, Self, Unpack

from vacate_stages.process import serving

from ._commands import Word, checked_argv, name_of
from ._core.spec import SESSION, StageSpec
from ._errors import StageTimeoutError
from ._options import Options, StageOptions
from ._report import Report
from ._sessions import StageSession


class Server:
    """A context manager, made by `vacate.server`. It has its `url` and `port` once it is ready."""

    def __init__(self, session: StageSession[Any], late: str) -> None:
        self._session, self._late = session, late
        self.port: int | None = None

    @property
    def url(self) -> str:
        if not (url := serving.url_of(self.port)):
            raise AttributeError("a server has a url once it is open, if its arguments or its env have {port}")
        return url

    @property
    def report(self) -> Report | None:
        """None until its processes have ended."""
        return self._session.report

    def open(self) -> Self:
        """Start it outside a `with` block. It stays until `close`, `vacate.release()` or the end of the program."""
        return self._start(self._session.open)

    def _start(self, opener: Callable[[], Any]) -> Self:
        try:
            self.port = opener().port
        except StageTimeoutError as error:
            if error.report and error.report.verdict:  # it did not time out in the queue
                error.args = (self._late,)
            raise
        return self

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self._start(self._session.__enter__)

    def __exit__(self, kind: object, error: BaseException | None, frames: TracebackType | None) -> None:
        self._session.__exit__(kind, error, frames)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process, such as that of a stage or a cell, gets its address."""
        return SimpleNamespace, (), {"url": serving.url_of(self.port), "port": self.port}

    def __repr__(self) -> str:
        return repr(self._session)


def server(argv: Sequence[Word], /, *, ready: serving.Ready, **options: Unpack[StageOptions]) -> Server:
    """Run a server in a `with` block. `ready` is a path that answers 200, or a function of the server's URL."""
    words, checked = checked_argv(argv), Options(preload=()).changed(options)
    with_port = {name: text for name, text in checked.env.items() if serving.PORT in text}
    if not (callable(ready) or (isinstance(ready, str) and ready.startswith("/"))):
        raise TypeError(f"ready must be a path such as '/health', or a function that says so, not {ready!r}")
    if isinstance(ready, str) and not (with_port or any(serving.PORT in word for word in words)):
        raise ValueError("a path as ready needs the server's port; write {port} in its arguments, or in its env")
    name = checked.name or name_of(words)
    spec = StageSpec(serving.RunningServer, name, checked, service=SESSION, code=tuple(words), bounds_its_own_end=True)
    sign = f"{ready} never answered 200" if isinstance(ready, str) else "its ready function never said so"
    late = (
        f"server {spec.name!r} was not ready within its timeout of {checked.timeout or 0:g} s, and was ended: {sign}."
    )
    return Server(StageSession(spec, (words, with_port, ready), {}), f"{late} Check ready, or raise timeout.")
