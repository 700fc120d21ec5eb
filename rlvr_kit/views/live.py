"""Redraws a run's dashboard in place while it trains. Outside a Jupyter kernel it does nothing."""

import sys
import warnings
from pathlib import Path
from time import perf_counter
from typing import Any

TIME_SHARE = 0.015


class LiveFigure:
    """Call it with the run's folder after every step, and with `final=True` at the end."""

    def __init__(self) -> None:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        self._active = hasattr(shell, "kernel")
        self._display: Any = None
        self._due = 0.0

    def __call__(self, folder: str | Path, final: bool = False) -> None:
        if not self._active or not (final or perf_counter() >= self._due):
            return
        from IPython.display import display

        from rlvr_kit.views.figures import plot_run

        started = perf_counter()
        try:
            bundle = {"image/png": plot_run(folder)._repr_png_(), "text/plain": "<live dashboard>"}
        except Exception as error:
            # A figure is not worth a training run.
            self._active = False
            warnings.warn(f"The live figure stopped, but training goes on: {error!r}", stacklevel=2)
            return
        if self._display is None:
            self._display = display(bundle, raw=True, display_id=True)
        else:
            self._display.update(bundle, raw=True)
        self._due = started + (perf_counter() - started) / TIME_SHARE
