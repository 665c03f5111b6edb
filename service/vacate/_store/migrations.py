"""Bring what earlier releases stored up to today's formats. Each function takes parsed JSON, and gives it back.

Two other things that old data relies on live where they are used: `values.MOVED_MODULES`, since workers need it, and
the private names in users' own pickles and resume keys. These must stay importable where they are:

- `vacate._options.Options` and `Size`, `vacate._report.Seconds`, and the home of every public name
- `vacate_monitors.verdict.Verdict` and `vacate_stages.messages.KilledProcess`
- the functions in `vacate_stages` that rebuild code, classes, exceptions and generators
- `vacate.tfx._executor.IsolatedExecutor` and `vacate.tft._stage._transform`
- `vacate._commands.Program` and `_with_its_files`
"""

from typing import Any

import msgspec

from vacate_monitors.account import Account
from vacate_monitors.baseline import DeviceBaseline
from vacate_monitors.debts import Debts
from vacate_monitors.ownership import UNSEEN, Ownership
from vacate_monitors.samples import TOLERANCE
from vacate_monitors.views import View

Json = dict[str, Any]


def manifest(stored: Json) -> Json:
    if stored["format"] != 1:
        return stored
    parts = stored["parts"]
    # The first release wrote no subject. Results with the same arguments still replace each other.
    subject = stored.get("subject") or ascii(
        (stored["slot"], parts.get("arguments", stored["key"]), parts.get("upstream"))
    )
    return _with_judgement(stored) | {"subject": subject}


def worker_note(stored: Json) -> Json:
    return stored if "format" in stored else _with_judgement(stored)


def _with_judgement(stored: Json) -> Json:
    """Format 1 had the verdict only as a part of its report."""
    judgement = (report := stored.get("report")) and {
        "verdict": report["verdict"],
        "evidence": report["evidence"].removesuffix("."),
        "held": report["gpu_held_bytes"],
    }
    return stored | {"format": 2, "judgement": judgement, "baselines": [_baseline(one) for one in stored["baselines"]]}


def _baseline(stored: Json) -> Any:
    """Format 1 had levels, and later an account of steps too. Both become an account of what is still owed."""
    facts, steps = stored["history"], stored.get("account")
    ours = dict.fromkeys(stored["ours"], UNSEEN)
    sizes = dict.fromkeys([*stored["earlier"], *ours]) | dict(stored.get("entries", ()))
    entries = Ownership(sizes, ours, {one: {UNSEEN} for one in sizes.keys() - {*ours, *stored["earlier"]}})
    entries.view = View(stored.get("view") or View.OWN) if facts["listed"] else None
    account = Account(facts["label"], entries, None if facts["floor"] is None else Debts.starting_at(facts["floor"]))
    has_sizes = steps["basis"] != "levels" if steps else facts["sized"] and facts["level_with_context"]
    if not has_sizes and facts["loaded_cuda"] is not False:
        account.unsized.pids[UNSEEN] = True
    elif (debts := account.debts) and steps:
        debts.level, debts.owed, debts.doubts = steps["level"], [*steps["debts"], *steps["broken"]], steps["doubts"]
        debts.base = debts.level - debts.total + sum(size for _, size in steps["falls"])
    elif debts and has_sizes and (held := facts["level_with_context"] - debts.base) > TOLERANCE:
        debts.level, debts.owed = debts.base + held, [held]
    ended = bool(steps["died_at"]) if steps else True
    return msgspec.to_builtins(DeviceBaseline(2, stored["uuid"], stored["boot"], account, ended))
