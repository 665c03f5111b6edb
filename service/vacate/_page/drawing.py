"""What the page's figures share."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import matplotlib.style
from matplotlib.figure import Figure

from .._text import plain, shortened

MANY = 150  # stages, above which shapes are drawn as one picture to keep the file small
RED, GREEN, BLUE, GREY, AMBER = "#b3261e", "#1b7f4d", "#2f6fb0", "#aab4be", "#d98a00"


@contextlib.contextmanager
def style() -> Iterator[None]:
    settings = {"svg.fonttype": "none", "text.parse_math": False, "font.size": 9, "axes.spines.top": False}
    with matplotlib.style.context(["default", {**settings, "axes.spines.right": False}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser has the fonts
        yield


def label(stage: str) -> str:
    return shortened(plain(stage), 22)


def as_svg(figure: Figure, description: str) -> str:
    figure.savefig(
        text := io.StringIO(), format="svg", dpi=110, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    return f'<svg role="img" aria-label="{description}"' + text.getvalue().partition("<svg")[2]
