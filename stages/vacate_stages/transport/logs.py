"""Give a worker the caller's logging set-up, with handlers that send each record back."""

import contextlib
import logging
from typing import Any, NamedTuple, Protocol

from ..messages import Log


class Sender(Protocol):
    def send(self, message: Any, /) -> bool: ...


class _Setting(NamedTuple):
    level: int
    propagate: bool
    handled: bool


Snapshot = tuple[int, dict[str, _Setting]]


def snapshot() -> Snapshot:
    settings = {}
    for name, logger in [("", logging.root), *list(logging.root.manager.loggerDict.items())]:
        if isinstance(logger, logging.Logger) and (logger.level or logger.handlers or not logger.propagate or not name):
            handled = any(type(handler) is not logging.NullHandler for handler in logger.handlers)
            settings[name] = _Setting(logger.level, logger.propagate, handled)
    return logging.root.manager.disable, settings


def forward(callers: Snapshot, channel: Sender) -> None:
    disabled, settings = callers
    logging.disable(disabled)
    for name, setting in settings.items():
        # Importing absl makes its logger, of a class of its own; it must not find a plain one there.
        if name == "absl" and name not in logging.root.manager.loggerDict:
            continue
        logger = logging.getLogger(name)
        if logger.level != setting.level:
            logger.setLevel(setting.level)
        logger.propagate = setting.propagate
        if setting.handled:
            logger.handlers = [_Forwarder(name, channel)]


def deliver(message: Log) -> None:
    record = logging.makeLogRecord(message.record)
    with contextlib.suppress(Exception):
        if logging.getLogger(record.name).filter(record):
            for handler in list(logging.getLogger(message.logger).handlers):
                if record.levelno >= handler.level:
                    handler.handle(record)


def text_of(message: Log) -> str:
    record = message.record
    return (
        f"{record.get('levelname')}:{record.get('name')}:{record.get('msg')}\n{record.get('exc_text') or ''}".rstrip()
    )


class _Forwarder(logging.Handler):
    def __init__(self, logger: str, channel: Sender) -> None:
        super().__init__()
        self._logger, self._channel = logger, channel

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = {name: _plain(value) for name, value in vars(record).items()}
            fields.update(msg=record.getMessage(), args=None, exc_info=None)
            if record.exc_info:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
            self._channel.send(Log(self._logger, fields))
        except Exception:
            self.handleError(record)


def _plain(value: Any, depth: int = 3) -> Any:
    """Only built-in values cross: unpickling a tensor would start its framework in the caller."""
    if value is None or type(value) in (str, int, float, bool, bytes):
        return value
    if depth and type(value) in (list, tuple):
        return type(value)(_plain(item, depth - 1) for item in value)
    if depth and type(value) is dict:
        return {_plain(key, 0): _plain(item, depth - 1) for key, item in value.items()}
    return str(value)
