"""A record of what a driver showed, as JSON Lines, which can be replayed through the verdict anywhere.

Sizes are bytes. It has no names of users, hosts, programs or files, and no device's UUID.
"""

from collections.abc import Iterable
from typing import Final, Literal, NamedTuple

import msgspec

from .account import Account
from .book import Book
from .members import Note
from .samples import Sample
from .verdict import Judgement, Verdict, judge

FORMAT: Final = 2  # in format 1, a scenario has only one stage


class Header(msgspec.Struct, tag="header"):
    format: Literal[1, 2]
    driver: str | None
    gpu: str
    capacity: int | None
    python: str


class Scenario(msgspec.Struct, tag="scenario"):
    """The lines up to the next scenario are its, in the book's order. Their times are seconds since its start."""

    name: str


class Look(msgspec.Struct, tag="sample"):
    sample: Sample
    stage: int = 0


class Event(msgspec.Struct, tag="event"):
    at: float
    kind: str


class Result(msgspec.Struct, tag="result"):
    verdict: Verdict | None
    peak: int | None
    outcome: str  # how the stage ended, which `vacate doctor` compares with what it should have done
    used_later: int | None  # the device's use a moment after the verdict, which shows a release that came too early
    stage: int = 0


Line = Header | Scenario | Look | Event | Result


def encode(lines: Iterable[Line]) -> bytes:
    return msgspec.json.Encoder().encode_lines(lines)


def decode(text: bytes) -> list[Line]:
    return msgspec.json.Decoder(Line).decode_lines(text)


class Replay:
    """The rules applied to the samples of several stages on one device, with no driver and no files."""

    def __init__(self) -> None:
        self.accounts: dict[int, Account] = {}
        self.book: Book | None = None

    def add(self, stage: int, sample: Sample) -> Judgement:
        """Gives the stage's verdict, which holds if its tree is dead. Its first sample is from before its start."""
        if account := self.accounts.get(stage):
            note = account.add(sample)
        else:
            account = self.accounts[stage] = Account.open(f"stage {stage}", "the GPU", sample)
            note = None if sample.level is None else Note(account.stage, account.title)
        self.book = self.book or Book.open(sample)
        if note:
            self.book = self.book.after(sample, note)
        return judge(account, self.book)

    def end(self, stage: int, at: float) -> None:
        """The stage has its verdict."""
        assert self.book
        self.book = self.book.without(self.accounts[stage].stage, at)


class Replayed(NamedTuple):
    scenario: Scenario
    verdicts: list[tuple[Sample, Judgement]]  # by today's rules, after each sample of one stage
    result: Result  # what that stage got when it was recorded


def replay(lines: Iterable[Line]) -> list[Replayed]:
    """One for each stage that ran."""
    found: list[Replayed] = []
    scenario, rules, verdicts = Scenario(""), Replay(), dict[int, list[tuple[Sample, Judgement]]]()
    for line in lines:
        if isinstance(line, Scenario):
            scenario, rules, verdicts = line, Replay(), {}
        elif isinstance(line, Look):
            verdicts.setdefault(line.stage, []).append((line.sample, rules.add(line.stage, line.sample)))
        elif isinstance(line, Result) and line.stage in verdicts:
            rules.end(line.stage, verdicts[line.stage][-1][0].at)
            found.append(Replayed(scenario, verdicts[line.stage], line))
    return found
