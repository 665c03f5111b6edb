"""`vacate doctor`: what this machine's driver can and cannot prove, found by trying."""

import fcntl
import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from vacate_monitors import drivers
from vacate_monitors.drivers import visibility
from vacate_monitors.drivers.readings import Device
from vacate_monitors.units import format_size
from vacate_monitors.verdict import Verdict
from vacate_monitors.views import View
from vacate_stages.probe import PROBE_BYTES, Probe, take_memory

from .._errors import VacateError, remedy_for
from .._leases import runtime
from .._leases.table import Table
from .._machine import status as machine
from .._stage import stage
from .._text import plain
from . import recording, status, terminal

_TRIAL_SECONDS = 20
_BY_ENTRIES = "Verdicts follow the stage's own entries, so other programs may grow, shrink, come and go."
_EXACT = "A stage's memory can be told from a neighbour's, so peaks and budgets are exact."
_WITHOUT_SIZES = (
    "Verdicts rest on the device's use coming back to where it was, or on the worker's own count at its end. "
    "Another program that grows or shrinks meanwhile can cause outputs to be withheld.",
    "The frameworks' caps hold, but the watchdog cannot stop a running stage. "
    "Peaks are the device's rise, or unknown beside other programs.",
)
_MEANINGS = {
    View.OWN: (_BY_ENTRIES, _EXACT),
    View.HOST_PIDS: (
        _BY_ENTRIES,
        "An entry is known by appearing as a process starts CUDA. If another program starts at that moment, "
        "a passed budget may show only at the stage's end.",
    ),
    View.NO_SIZES: _WITHOUT_SIZES,
    View.NOTHING: _WITHOUT_SIZES,
}


def command(
    record: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also run each hardware scenario, and write every reading to this file."),
    ] = None,
) -> None:
    """Say what this machine's driver can prove. With a GPU, take and release some of its memory."""
    warnings.simplefilter("ignore")
    _check_machine()
    driver, healthy = drivers.system(), True
    inventory = driver.inventory()
    if inventory.problem:
        _line(f"A GPU seems to be present, but it cannot be read: {inventory.problem}.")
        _line("Nothing can be proved, so stages refuse to start, unless they have gpus=0 or on_unreleased='warn'.")
        raise SystemExit(terminal.FAILED)
    if not inventory.devices:
        _line(f"No GPU: {inventory.absence}. Stages run on the CPU with the verdict no_gpu; no GPU memory is checked.")
    else:
        _line(f"Driver: {driver.version() or 'unknown'}")
    visible = visibility.visible(inventory.devices, os.environ)
    for device in inventory.devices:
        size = format_size(device.capacity) + " usable" if device.capacity else "no memory total"
        _line(f"\n{device.label}: {device.name}, {size}, {device.uuid}")
        if device not in visible:
            _line("  Hidden by CUDA_VISIBLE_DEVICES, so it is not used.")
        elif device.problem:
            _line(f"  Cannot be used: {device.problem}.")
            healthy = False
        else:
            healthy &= _check_device(driver, device)
    if record:
        healthy &= _record(driver, [one for one in visible if not one.problem], record)
    raise SystemExit(0 if healthy else terminal.FAILED)


def _record(driver: drivers.Driver, usable: Sequence[Device], path: Path) -> bool:
    leased = {uuid for lease in Table().observe() if lease.alive for uuid in lease.devices}
    if (device := next((one for one in usable if one.memory_id not in leased), None)) is None:
        why = (
            "every usable GPU has a stage on it. Run this again when one is free"
            if usable
            else "there is no usable GPU"
        )
        _line(f"\nNothing was recorded, since {why}.")
        return False
    try:
        with path.open("xb") as file:
            _line(f"\nRecording on {device.label}:")
            healthy = recording.record(driver, device, file, _line)
    except OSError as error:
        _line(f"\n{path} cannot be written: {error.strerror}. Name a new file in a folder that you can write to.")
        return False
    _line(f"{path} has every reading, the GPU's model and the driver's version, and no names of people or files.")
    return healthy


def _line(text: str) -> None:
    print(plain(text, one_line=False), flush=True)


def _check_machine() -> None:
    try:
        Table().snapshot()
        stage(os.getpid, gpus=0, timeout=_TRIAL_SECONDS)()
    except VacateError as error:
        _line(f"Stages cannot run: {error}")
        raise SystemExit(terminal.FAILED) from None
    _line(f"Workers start and are torn down. Leases are kept in {runtime.folder()}.")
    if private := runtime.why_private():
        _line(f"{private}.")
    try:
        with tempfile.TemporaryFile(dir=".") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
    except OSError as error:
        _line(f"A graph's workspace cannot lie in this folder: {error}. {remedy_for(error, 'Choose one elsewhere')}.")


def _check_device(driver: drivers.Driver, device: Device) -> bool:
    leases = Table().observe()
    for text in status.lines_on_others(machine.describe_device(machine.look_at(driver, device), leases)):
        _line(text)
    if device.exclusive:
        _line("  Its compute mode allows one process at a time: stages cannot share it, nor use it from two processes.")
    if busy := [lease for lease in leases if device.memory_id in lease.devices and lease.alive]:
        _line(f"  Not tried, since it is in use by {busy[0].describe()}. Run this again when that is over.")
        return True
    trial = stage(
        take_memory, name="doctor", timeout=_TRIAL_SECONDS, release_timeout=_TRIAL_SECONDS, on_unreleased="warn"
    )
    try:
        result = trial.options(env={"CUDA_VISIBLE_DEVICES": device.uuid}).with_report(device.memory_id)
    except (VacateError, OSError, RuntimeError) as error:
        _line(f"  A trial could not take {format_size(PROBE_BYTES)}: {error}")
        return False
    report = result.report
    peak = format_size(report.gpu_peak_bytes)
    took = f"  A trial took {format_size(PROBE_BYTES)}; with its context, the peak was {peak}."
    if report.verdict is Verdict.RELEASED:
        _line(f"{took} It was released {(report.seconds.release or 0) * 1000:.0f} ms after the process died.")
    else:
        _line(f"{took} The verdict is {report.verdict}, so outputs would be withheld.")
    _line(f"  Evidence: {report.evidence}")
    for text in _abilities(result.value):
        _line(f"  {text}")
    return report.verdict is Verdict.RELEASED and (result.value.rise is None or result.value.rise >= PROBE_BYTES)


def _abilities(probe: Probe) -> list[str]:
    if probe.rise is None:
        total = "Cannot see the device's total, as on unified memory: a lag that is not listed is invisible."
    elif probe.rise < PROBE_BYTES:
        total = "The device's total did not rise by what was taken, so it proves nothing (or a neighbour freed memory)."
    else:
        total = "Can prove that the device's total returns to its baseline."
    view = probe.view
    lines = [total, f"Here {view.description}.", *_MEANINGS[view]]
    return lines if view is View.OWN else [*lines, f"{view.remedy}."]
