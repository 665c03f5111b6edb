"""Do what a normal exit would do for the user's data, before the worker calls ``os._exit``."""

import atexit
import contextlib
import ctypes
import errno
import gc
import io
import itertools
import logging
import os
import sys
import weakref
from types import FunctionType, ModuleType
from typing import Any

from .. import frameworks, users_code

DATA_LOST = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
_libc = ctypes.CDLL(None)
_STREAM: Any = io.IOBase.__base__  # the C class, which is far quicker to test for than the abstract one


def forget_inherited_handlers() -> None:
    """Clean-ups that the template's imports registered are not a worker's to run. Call it in the template."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False
    sys.modules[__name__] = sys.modules.pop(__name__)  # whatever follows it there, a worker has imported


def touch_pages() -> None:
    _writers()
    _drop_globals([])


def end_idle_pools() -> None:
    """joblib keeps its processes for a next call, with a thread that would be waited for."""
    for name in ("joblib.externals.loky.reusable_executor", "loky.reusable_executor"):
        with contextlib.suppress(AttributeError):
            if not (executor := sys.modules.get(name)._executor)._pending_work_items:  # type: ignore[union-attr]
                executor.shutdown(kill_workers=True)


def finish(namespaces: list[dict[str, Any]]) -> None:
    """`namespaces` are the globals of functions that came by value. Raises OSError if data is lost."""
    if multiprocessing := sys.modules.get("multiprocessing.util"):
        atexit.unregister(multiprocessing._exit_function)  # it would wait for ever for a child
        for finalizer in list(multiprocessing._finalizer_registry.values()):
            if getattr(finalizer._callback, "__qualname__", "") in ("SemLock._cleanup", "_remove_temp_dir"):
                with contextlib.suppress(Exception):
                    finalizer()
    atexit._run_exitfuncs()
    logging.shutdown()
    try:
        any_open = _flush_writers()  # unlike a destructor, this reports a full disk
        _drop_globals(namespaces)
        if any_open:
            _close_writers()
    finally:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
        _libc.fflush(None)


def flush_native_streams() -> None:
    _libc.fflush(None)


def _drop_globals(namespaces: list[dict[str, Any]]) -> None:
    """Let the destructors of archives, Parquet writers, databases and the like write their endings."""
    # Only the modules imported since the fork: merely looking at an older name would copy its page.
    # They are listed in one step, since a daemon thread may still be importing.
    newest_first = itertools.chain.from_iterable(map(reversed, [sys.modules]))
    for name in list(itertools.takewhile(__name__.__ne__, newest_first)):
        if users_code.is_users(module := sys.modules.get(name)):
            namespaces.append(vars(module))
    for namespace in namespaces:
        for name in reversed(list(namespace)):
            if not name.startswith("__") and _may_hold_a_file(namespace.get(name)):
                namespace[name] = None


def _may_hold_a_file(value: object) -> bool:
    if type(value).__module__ == "multiprocessing.pool":  # its destructor would end strays that the report should name
        return False
    return not issubclass(type(value), ModuleType | FunctionType | type | str | bytes | int | float)


def _writers() -> list[Any]:
    kinds = (_STREAM, *(kind for framework in frameworks.in_use() for kind in framework.writer_types()))
    everything = gc.get_objects()
    wanted = {kind for kind in set(map(type, everything)) if issubclass(kind, kinds)}
    return [one for one in everything if type(one) in wanted and _is_open_writer(one)] if wanted else []


def _is_open_writer(one: Any) -> bool:
    if not isinstance(one, _STREAM):
        return True
    with contextlib.suppress(Exception):
        if one.closed or not one.writable() or isinstance(one, io.BytesIO | io.StringIO):
            return False
        with contextlib.suppress(OSError):
            return bool(one.fileno() > 2)
        return True
    return False


def _flush_writers() -> bool:
    writers = _writers()
    for writer in writers:
        _try(writer.flush)
    return bool(writers)


def _close_writers() -> None:
    """Close wrappers before what they wrap: a gzip stream writes its trailer into its file."""
    writers = {id(writer): writer for writer in _writers()}
    while writers:
        wrapped = {id(part) for writer in writers.values() for part in _parts(writer) if part is not writer}
        for key in (writers.keys() - wrapped) or list(writers):
            _try(writers.pop(key).close)


def _parts(writer: object) -> list[object]:
    direct = gc.get_referents(writer)
    return [*direct, *gc.get_referents(*(part for part in direct if isinstance(part, dict)))]


def _try(action: Any) -> None:
    try:
        action()
    except Exception as error:
        if any(os.strerror(number) in str(error) for number in DATA_LOST):  # TensorFlow's errors have no errno
            raise OSError(str(error)) from error
