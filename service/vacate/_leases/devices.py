"""Find the devices that a stage may use, or the reason why it has none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vacate_monitors.drivers import Driver, visibility
from vacate_monitors.drivers.readings import Device

from .._errors import DeviceError
from .._options import Options


@dataclass(frozen=True)
class Choice:
    devices: tuple[Device, ...] = ()
    absence: str | None = None  # the stage runs on the CPU, for this reason
    problem: str | None = None  # there is a GPU, and it cannot be watched


def choose(driver: Driver, who: str, options: Options, env: Mapping[str, str], *, ordered: bool = False) -> Choice:
    choice = _choose(driver, options, env, ordered)
    if choice.absence and options.require_gpu:
        raise DeviceError(f"{who} requires a GPU, but {choice.absence}. Drop require_gpu to run on the CPU.")
    if choice.problem and options.on_unreleased == "raise":
        raise unreadable(who, choice.problem)
    if 0 < (count := len({device.memory_id for device in choice.devices})) < options.gpus:
        raise DeviceError(
            f"{who} asks for {options.gpus} GPUs, and this process can use {count}. "
            "Lower gpus, or check CUDA_VISIBLE_DEVICES."
        )
    if options.gpu_ids == "index" and any(device.parent for device in choice.devices):
        raise DeviceError(f"{who} has gpu_ids='index', but CUDA has no index for a MIG instance. Drop gpu_ids.")
    return choice


def names(driver: Driver, devices: Sequence[Device], options: Options, env: Mapping[str, str]) -> dict[str, str]:
    """By UUID, their entries in a stage's CUDA_VISIBLE_DEVICES. Indices are NVML's, so they follow the PCI bus."""
    by_index = options.gpu_ids == "index" or (
        options.gpu_ids == "auto" and visibility.indices_are_certain(driver.inventory().devices, env)
    )
    return {device.uuid: str(device.index) if by_index else device.uuid for device in devices}


def unreadable(who: str, problem: str) -> DeviceError:
    return DeviceError(
        f"{who} did not start, because its GPU memory could not be verified: {problem}. "
        "Run `vacate doctor`. To go on meanwhile, use gpus=0 for the CPU, or on_unreleased='warn' for no check."
    )


def _choose(driver: Driver, options: Options, env: Mapping[str, str], ordered: bool) -> Choice:
    if not options.gpus:
        return Choice(absence="the stage has gpus=0")
    if visibility.hides_everything(env):
        return Choice(absence="CUDA_VISIBLE_DEVICES hides every GPU")
    inventory = driver.inventory()
    if not inventory.devices:
        return Choice(problem=inventory.problem, absence=inventory.absence or None)
    visible = visibility.visible(inventory.devices, env, ordered=ordered)
    if not visible:
        return Choice(absence="CUDA_VISIBLE_DEVICES names no GPU of this machine")
    usable = tuple(device for device in visible if not device.problem)
    return Choice(usable, problem=None if usable else "; ".join(f"{one.label}: {one.problem}" for one in visible))
