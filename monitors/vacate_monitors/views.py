"""What a driver's process list shows from where we stand, which depends on the driver and on the container."""

from enum import StrEnum


class View(StrEnum):
    OWN = "own"
    HOST_PIDS = "host_pids"
    NO_SIZES = "no_sizes"
    NOTHING = "nothing"

    @property
    def description(self) -> str:
        return {
            View.OWN: "the driver lists our processes with their sizes, though it may leave out other containers'",
            View.HOST_PIDS: "the driver lists PIDs from another namespace, as in a container that does not share "
            "the host's",
            View.NO_SIZES: "the driver lists processes without their sizes, as in WSL, or in a container with a "
            "driver older than 565.57",
            View.NOTHING: "the process list is empty or refused, as in some containers",
        }[self]

    @property
    def remedy(self) -> str:
        own_gpu = "Give the stage a GPU that nothing else uses"
        share = "the host's PID namespace (docker --pid=host, or hostPID in Kubernetes)"
        return {
            View.OWN: f"If other containers use this GPU, {share} lets vacate see them",
            View.HOST_PIDS: f"With {share}, or a driver from 565.57 on, vacate knows its own entries for certain",
            View.NO_SIZES: f"{own_gpu}, or in a container use a driver from 565.57 on",
            View.NOTHING: f"{own_gpu}, or use {share}",
        }[self]


def advice_for(view: View | None) -> str:
    """Sentences on what this kind of list can show. `view` is None if no process lived long enough to be seen."""
    return f"Here {view.description}. {view.remedy}." if view else f"{View.NOTHING.remedy}."
