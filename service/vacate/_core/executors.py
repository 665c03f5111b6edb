"""Choose by name where a piece of work gets its workers: on this machine, or on a cluster."""

from .context import Executor


def check_name(name: object) -> None:
    if name not in (None, "local", "ray"):
        raise ValueError(f"executor must be 'local' or 'ray', not {name!r}")


def named(name: str | None) -> Executor | None:
    """The executor of that name, or None for this machine."""
    check_name(name)
    if name != "ray":
        return None
    try:
        from .cluster.cluster import Cluster
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"executor='ray' needs {error.name}; install vacate with its 'ray' extra") from None
    return Cluster()
