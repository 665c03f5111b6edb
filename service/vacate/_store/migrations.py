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
from vacate_monitors.amounts import Amount, Mark, near
from vacate_monitors.baseline import DeviceBaseline
from vacate_monitors.book import Book
from vacate_monitors.members import Member
from vacate_monitors.ownership import UNSEEN
from vacate_monitors.samples import TOLERANCE

Json = dict[str, Any]


def manifest(stored: Json) -> Json:
    if stored["format"] == 1:
        parts = stored["parts"]
        # The first release wrote no subject. Results with the same arguments still replace each other.
        subject = stored.get("subject") or ascii(
            (stored["slot"], parts.get("arguments", stored["key"]), parts.get("upstream"))
        )
        stored = _to_format_2(stored) | {"subject": subject}
    return _to_format_3(stored)


def worker_note(stored: Json) -> Json:
    return _to_format_3(stored if "format" in stored else _to_format_2(stored))


def _to_format_2(stored: Json) -> Json:
    """Format 1 had the verdict only as a part of its report."""
    judgement = (report := stored.get("report")) and {
        "verdict": report["verdict"],
        "evidence": report["evidence"].removesuffix("."),
        "held": report["gpu_held_bytes"],
    }
    return stored | {"format": 2, "judgement": judgement, "baselines": list(map(_with_debts, stored["baselines"]))}


def _to_format_3(stored: Json) -> Json:
    if stored["format"] != 2:
        return stored
    return stored | {"format": 3, "baselines": list(map(_with_book, stored["baselines"]))}


def _with_debts(stored: Json) -> Json:
    """A baseline of format 1 had levels, and later steps too. Format 2 had debts, which are what is still out."""
    facts, steps = stored["history"], stored.get("account")
    ours = dict.fromkeys(stored["ours"], UNSEEN)
    sizes = dict.fromkeys([*stored["earlier"], *ours]) | dict(stored.get("entries", ()))
    candidates = {one: [UNSEEN] for one in sizes.keys() - {*ours, *stored["earlier"]}}
    view = (stored.get("view") or "own") if facts["listed"] else None
    account = {
        "label": facts["label"],
        "entries": {"sizes": sizes, "ours": ours, "candidates": candidates, "view": view},
    }
    floor = facts["floor"]
    debts = None if floor is None else {"level": floor, "start": floor, "base": floor, "rivals": [floor]}
    has_sizes = steps["basis"] != "levels" if steps else facts["sized"] and facts["level_with_context"]
    if not has_sizes and facts["loaded_cuda"] is not False:
        account["unsized"] = {"pids": {UNSEEN: True}}
    elif debts and steps:
        owed, doubts, fallen = (
            [*steps["debts"], *steps["broken"]],
            steps["doubts"],
            sum(size for _, size in steps["falls"]),
        )
        base = steps["level"] - sum(owed) - sum(doubts) + fallen
        debts |= {"level": steps["level"], "base": base, "owed": owed, "doubts": doubts}
    elif debts and has_sizes and (held := facts["level_with_context"] - floor) > TOLERANCE:
        debts |= {"level": floor + held, "owed": [held]}
    ended = bool(steps["died_at"]) if steps else True
    return {"uuid": stored["uuid"], "boot": stored["boot"], "account": account | {"debts": debts}, "ended": ended}


def _with_book(stored: Json) -> Any:
    """The debts become the stage's own copy of a book. It has three moments: earlier, the start and the end."""
    old, stage = stored["account"], "stored"
    debts, unsized = old["debts"] or {"level": 0, "start": 0, "base": 0, "rivals": []}, old.get("unsized", {})
    level, base = debts["level"], debts["base"]
    figures = {"level": old["debts"] and level, "start": debts["start"], "base": base, "mapped": old.get("managed", 0)}
    account = msgspec.convert(old | figures | {"stage": stage, "title": "the stage"}, Account, str_keys=True)
    twins = [size for size in old.get("remains", ()) if any(near(size, held) for held in old["last_held"])]
    owed = [(size, debts.get("contested", False)) for size in debts.get("owed", ())]
    owed += [(size, True) for size in (*debts.get("doubts", ()), debts.get("partly_paid"), *twins) if size]
    start = Mark(1, base - sum(twins))
    top = start.level + sum(size for size, _ in owed)
    out = tuple(Amount(size, start, top, 2, stages=frozenset({stage}), is_doubtful=doubt) for size, doubt in owed)
    taken = tuple(Amount(size, Mark(0, 0), base, 0) for size in debts["rivals"] if size not in twins)
    # Unless the level had yet to fall after an unsized process, it need only be back at its base.
    last = Mark(2, level if unsized.get("awaits_fall") else max(level, base + 2 * TOLERANCE))
    entries = {entry: size for entry, size in account.entries.sizes.items() if size}
    member = Member(0, last, start if account.unsized.pids or account.mapped else Mark(2, level))
    book = Book(entries, level, 2, Mark(2, level), 2, out, taken, {stage: member})
    return msgspec.to_builtins(DeviceBaseline(3, stored["uuid"], stored["boot"], account, book, stored["ended"]))
