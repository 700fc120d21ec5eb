import subprocess
import sys
from base64 import b64decode
from types import SimpleNamespace

import IPython.display
import matplotlib.style
import nbformat
import pytest
from made_up_runs import SUMS, write_run
from nbclient import NotebookClient

import rlvr_kit as rk
from rlvr_kit.views import live
from rlvr_kit.views.figures import update_curves

HELD_OUT = [("What is 700 + 700?", "1400", ["1,400", "1400"])]


def curves(figure):
    lines = (line for axes in figure.axes for line in axes.lines)
    return {line.get_label(): list(line.get_ydata()) for line in lines if line.get_label()[0] != "_"}


def test_the_dashboard_draws_the_runs_figures(tmp_path):
    figure = rk.plot_run(write_run(tmp_path, SUMS, HELD_OUT, bonus=lambda row: 0.25))
    assert curves(figure) == {
        "reward": [0.375, 0.75],
        "accuracy": [0.125, 0.5],
        "task part": [0.125, 0.5],
        "format part": [0.25, 0.25],
        "all 0": [0.5, 0],
        "mixed": [0.5, 1],
        "all 1": [0, 0],
        "no gradient": [0.5, 0],
        "length": [8, 6.25],
        "truncated": [0.125, 0],
        "mismatch": [0.625, 0.5],
        "no_answer": [0.125, 0],
        "entropy": [1, 0.5],
        "sampled": [0.5],
    }
    assert all(axes.get_ylabel() for axes in figure.axes)


def test_smoothing_keeps_the_raw_curve(tmp_path):
    raw, bold = rk.plot_run(write_run(tmp_path, SUMS * 2), panels="accuracy", smooth=3).axes[0].lines
    assert list(raw.get_ydata()) == [0.125, 0.5, 0.125, 0.5]
    assert list(bold.get_ydata()) == pytest.approx([0.3125, 0.25, 0.375, 0.3125])


def test_runs_overlay_and_seeds_share_a_colour(tmp_path):
    runs = [write_run(tmp_path / str(n), SUMS[:n], settings={"recorded": "x"} if n else {}) for n in range(3)]
    figure = rk.plot_run(
        {"_new $\\bad$": runs[0].path, "old": runs[1:]}, panels=["reward", "accuracy", "reasons"]
    )
    first, second, third = figure.axes[0].lines
    assert first.get_color() != second.get_color() == third.get_color()
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_new $\\bad$", "old (recorded)"]
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", [0, 1])
def test_a_run_that_has_barely_begun(tmp_path, steps):
    rk.plot_run(str(write_run(tmp_path, SUMS[:steps]).path)).savefig(tmp_path / "run.svg")
    assert "Groups" in (tmp_path / "run.svg").read_text("utf-8")


def test_a_style_sheet_restyles_it(tmp_path):
    with matplotlib.style.context("dark_background"):
        figure = rk.plot_run(write_run(tmp_path, SUMS), panels="reward")
    assert figure.get_facecolor() == (0, 0, 0, 1)
    assert figure.axes[0].get_legend().get_texts()[0].get_color() == "white"


@pytest.mark.parametrize(
    "options", [{"panels": "loss"}, {"panels": []}, {"smooth": 0}, {"runs": []}, {"runs": 3}]
)
def test_bad_options(tmp_path, options):
    with pytest.raises(rk.InputError):
        rk.plot_run(**{"runs": write_run(tmp_path, SUMS)} | options)


def test_updated_curves_equal_a_fresh_figure(tmp_path):
    figure, later = rk.plot_run(write_run(tmp_path / "a", SUMS[:1])), write_run(tmp_path / "b", SUMS)
    update_curves(figure, later)
    assert curves(figure) == curves(rk.plot_run(later))


def test_outside_a_kernel_the_live_figure_loads_no_matplotlib():
    script = "import sys; from rlvr_kit.views.live import LiveFigure; LiveFigure()('nowhere', final=True); "
    subprocess.run([sys.executable, "-c", script + "assert 'matplotlib' not in sys.modules"], check=True)


def test_in_a_kernel_each_figure_shows_once_and_the_live_one_updates_in_place(tmp_path):
    write_run(tmp_path / "early", SUMS[:1])
    write_run(tmp_path / "late", SUMS)
    start = "import rlvr_kit as rk\nfrom rlvr_kit.views.live import LiveFigure\n"
    sources = [
        start + "LiveFigure()('early')",
        "live = LiveFigure()\nlive('early')\nlive('late', final=True)",
        "LiveFigure()('late', final=True)",
        "rk.plot_run('late', panels='reward')",
        "%matplotlib inline\nrk.plot_run('late', panels='reward')",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert [len(cell.outputs) for cell in notebook.cells] == [1] * len(sources)
    early, updated, late, *_ = (b64decode(cell.outputs[0].data["image/png"]) for cell in notebook.cells)
    assert early != updated == late


@pytest.fixture
def in_kernel(monkeypatch):
    monkeypatch.setattr(IPython, "get_ipython", lambda: SimpleNamespace(kernel=None))


@pytest.mark.parametrize(("step_seconds", "steps"), [(2, 40), (0.1, 5000), (30, 100)])
def test_the_live_figure_keeps_to_its_budget(in_kernel, monkeypatch, step_seconds, steps):
    clock = SimpleNamespace(now=0.0, repaints=0)

    def draw(*_):
        clock.now += 0.3

    def repaint(self, *_):
        clock.now, clock.repaints, self._display = clock.now + 0.04, clock.repaints + 1, True

    monkeypatch.setattr(live, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(live.LiveFigure, "_draw_background", draw)
    monkeypatch.setattr(live.LiveFigure, "_repaint", repaint)
    figure = live.LiveFigure()
    for step in range(1, steps + 1):
        clock.now += step_seconds
        figure("run", final=step == steps)
    assert clock.now < 1.03 * step_seconds * steps
    assert clock.repaints >= min(steps, clock.now / 5)


def test_a_broken_figure_does_not_stop_training(in_kernel, tmp_path):
    with pytest.warns(UserWarning, match="training goes on"):
        live.LiveFigure()(tmp_path)
