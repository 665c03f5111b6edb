"""The page's text and tables."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from vacate_monitors.units import format_size

from .. import _budget_advice
from .._report import SUMMARY_HEADINGS, Status, profile_as_html, summary_of
from .._store import logs, summaries
from .._store.journal import Entry
from .._text import escaped, html_table, shortened
from . import graph, timeline

_MOST_WORKER_ROWS = 20  # for each map
_MOST_LOG_LINES = 30
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<title>vacate: run {run}</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; color: #1c2733; max-width: 1080px; margin: 2em auto; padding: 0 1em }}
h1 {{ font-size: 1.5em; margin-bottom: 0 }} h2 {{ font-size: 1.15em; margin: 1.6em 0 .4em }}
svg {{ max-width: 100%; height: auto }} .wide {{ overflow-x: auto }} strong {{ color: #b3261e }}
table {{ border-collapse: collapse; width: 100%; font-size: 14px }}
th, td {{ text-align: left; vertical-align: top; padding: .35em .6em; border-bottom: 1px solid #dde3e9 }}
th, td {{ white-space: nowrap }}
td:first-child, td:last-child {{ white-space: pre-wrap; overflow-wrap: anywhere; min-width: 7em }}
</style></head><body>
<h1>Run {run}</h1>
<p>{headline}</p>
<h2>Memory over time</h2>
{timeline}
{profiles}
<h2>Graph</h2>
{graph}
<h2>Verdicts</h2>
<div class="wide">{table}</div>
{stacks}
{last_lines}
{advice}
<p>A suggested gpu_memory is the peak, plus 10% and 512 MiB for each process, rounded up.
It holds for inputs like this run's.</p>
{transforms}
</body></html>
"""


def render(run: str, entries: Sequence[Entry], damaged: int, log_paths: Mapping[str, Path] = {}) -> str:
    # In a long run, what went wrong must not be buried.
    trouble_first = sorted(entries, key=lambda entry: entry.report.error is None)
    rows = (row for entry in trouble_first for row in _rows(entry))
    timed = [one for entry in entries for one in (entry, *_named_workers(entry)) if one.timeline]
    return _PAGE.format(
        run=escaped(run),
        headline=_headline(entries, damaged),
        timeline=timeline.draw(timed) if timed else "<p>No stage ran: each was reused, skipped or refused.</p>",
        profiles="".join(profile_as_html(entry.report) for entry in entries),
        stacks="".join(map(_stack, entries)),
        graph=graph.draw(entries),
        table=html_table([*SUMMARY_HEADINGS, "suggested gpu_memory", "evidence"], rows),
        advice="".join(f"<p>{escaped(sentence)}</p>" for sentence in _budget_advice.on_budgets(entries)),
        last_lines="".join(_last_lines(entry, log_paths) for entry in entries if entry.report.status is Status.FAILED),
        transforms="".join(map(_transform_summary, entries)),
    )


def _stack(entry: Entry) -> str:
    report = entry.report
    heading = f"<h2>Where {escaped(report.label or report.stage)} was when it was ended</h2>"
    note = "<p>The innermost call comes first.</p>"
    return f'{heading}{note}<pre class="wide">{escaped(report.stack)}</pre>' if report.stack else ""


def _last_lines(entry: Entry, log_paths: Mapping[str, Path]) -> str:
    try:
        lines = logs.read(log_paths[entry.attempt or ""]).text.split("\n")[-_MOST_LOG_LINES - 1 :]
    except (KeyError, OSError):
        return ""
    text = escaped("\n".join(shortened(line, 2000) for line in lines))
    name = escaped(entry.report.label or entry.report.stage)
    return f'<h2>The last lines of {name}</h2><pre class="wide">{text}</pre>'


def _transform_summary(entry: Entry) -> str:
    report = entry.report
    if not (summary := report.output_dir and summaries.stored_in(report.output_dir / summaries.FOLDER)):
        return ""
    name = escaped(report.label or report.stage)
    return f'<h2>What {name} read and learned</h2><div class="wide">{summary.html()}</div>'


def _rows(entry: Entry) -> Iterator[list[str]]:
    """A node's row, and below it those of a map's workers."""
    workers = sorted(_named_workers(entry), key=lambda worker: worker.report.error is None)
    for one in (entry, *workers[:_MOST_WORKER_ROWS]):
        report = one.report
        items = None if report.calls is None else f"{report.calls:,} item{'s' * (report.calls != 1)}."
        left_out = len(workers) - _MOST_WORKER_ROWS if one is entry else 0
        notes = [
            items,
            report.node and f"On {report.node}.",
            report.evidence,
            report.error,
            f"{left_out:,} of its workers are not listed." * (left_out > 0),
        ]
        yield [*summary_of(report), _suggestion(one), "\n".join(filter(None, notes))]


def _named_workers(entry: Entry) -> list[Entry]:
    names = (f"{entry.report.label or entry.report.stage}, worker {number}" for number in itertools.count(1))
    return [
        dataclasses.replace(one, report=dataclasses.replace(one.report, stage=name, label=None, kind="call"))
        for one, name in zip(entry.workers, names, strict=False)
    ]


def _headline(entries: Sequence[Entry], damaged: int) -> str:
    counts = collections.Counter(entry.report.status for entry in entries)
    statuses = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    text = f"{len(entries):,} stage{'s' * (len(entries) > 1)}: {statuses}. "
    on_gpu = [entry.report for entry in entries if entry.report.verdict not in (None, "no_gpu")]
    if unreleased := sum(report.verdict != "released" for report in on_gpu):
        text += f"<strong>The GPU memory of {unreleased:,} of them was not seen to come back.</strong>"
    elif on_gpu:
        text += "Every stage that had a GPU gave its memory back."
    else:
        text += "No GPU was used, and no GPU memory was checked."
    return text + (f" <strong>Damaged records left out: {damaged}.</strong>" if damaged else "")


def _suggestion(entry: Entry) -> str:
    report, peak = entry.report, entry.report.gpu_peak_bytes
    if not report.devices:
        return "-"
    if peak is None:
        return "unknown"
    if report.status is Status.FAILED:  # it did not get to the end, so the peak is only a lower bound
        return f"over {format_size(peak)}" if peak else "unknown"
    if not peak:
        return "none: gpus=0"
    return format_size(size) if (size := _budget_advice.figure_for(entry)) else "100%"
