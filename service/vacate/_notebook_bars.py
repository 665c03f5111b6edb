"""A bar for each map, in a notebook."""

import sys
from typing import Any

from ._events import Event
from ._text import escaped


class Bars:
    def __init__(self) -> None:
        self._shown: dict[int, Any] = {}

    @classmethod
    def if_shown(cls) -> "Bars | None":
        """Bars for a run's maps, or None outside a notebook."""
        shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
        return cls() if hasattr(shell, "kernel") else None

    def show(self, event: Event) -> None:
        if event.done is None:
            return
        amount = f' value="{event.done}" max="{event.total}"' if event.total else ""  # with none, it swings to and fro
        text = f"{event.label or event.stage}: {event.message}"
        html = f'<div class="tex2jax_ignore mathjax_ignore"><progress{amount}></progress> {escaped(text)}</div>'
        shown = {"text/html": html, "text/plain": text}
        if event.index in self._shown:
            self._shown[event.index].update(shown, raw=True)
        else:
            self._shown[event.index] = sys.modules["IPython.display"].display(shown, raw=True, display_id=True)
