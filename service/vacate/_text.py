"""Users' text stays text, in a terminal and in a page."""

import html
import re
from collections.abc import Iterable, Sequence

ALARMING = ("failed", "withheld", "held", "unverified")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str, *, one_line: bool = True) -> str:
    """`text` with nothing in it that a terminal would obey."""
    text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
    return text.replace("\n", "\\n").replace("\t", " ") if one_line else text


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def escaped(text: str) -> str:
    return html.escape(plain(text, one_line=False))


def html_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def cell(text: str) -> str:
        return f"<td><strong>{text}</strong></td>" if text in ALARMING else f"<td>{escaped(shortened(text, 2000))}</td>"

    head = "".join(f"<th>{escaped(heading)}</th>" for heading in headings)
    body = "\n".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    # The classes keep a notebook from reading dollar signs as mathematics.
    return f'<table class="tex2jax_ignore mathjax_ignore"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
