"""`ZeroReader`: pages through a run's zero-scored answers."""

from html import escape
from typing import Any

import ipywidgets as widgets

from rlvr_kit.runs.opening import RunLike, as_run


class ZeroReader:
    def __init__(self, run: RunLike) -> None:
        rollouts = as_run(run).rollouts
        self._zeros = rollouts[rollouts.score == 0]
        place, card = widgets.BoundedIntText(0, max=max(0, len(self._zeros) - 1)), widgets.HTML(self._card(0))
        place.observe(lambda change: setattr(card, "value", self._card(change.new)), "value")
        self.widget = widgets.VBox([place, card])

    def _card(self, place: int) -> str:
        columns = ["prompt", "completion", "reference", "answer", "reason"]
        rows = self._zeros[columns].iloc[place : place + 1].to_dict("records")
        return "".join(f"<b>{k}</b><pre>{escape(str(v))}</pre>" for row in rows for k, v in row.items())

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        view = {"version_major": 2, "version_minor": 0, "model_id": self.widget.model_id}
        static = "<hr>".join(map(self._card, range(3)))
        return {"text/html": static, "application/vnd.jupyter.widget-view+json": view}
