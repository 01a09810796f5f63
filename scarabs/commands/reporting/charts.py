"""The report's figures, drawn by Matplotlib as SVG."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure

from scarabs.core import metrics
from scarabs.core.console import printable

P = ParamSpec("P")
_BLUE, _ORANGE, _GREY = "#2a6fbb", "#d9730d", "#9aa5b1"
_MOST_POINTS, _MOST_CLASSES = 1000, 12
# Text stays text: the browser has the fonts for any script, and a dollar sign starts no formula.
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
}


def _chart(draw: Callable[Concatenate[Any, P], None]) -> Callable[Concatenate[str, P], Markup]:
    @wraps(draw)
    def drawn(title: str, /, *arguments: P.args, **keys: P.kwargs) -> Markup:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
            figure = Figure((3.7, 2.9))
            axes = figure.add_axes((0.18, 0.17, 0.79, 0.72), title=_short(title, 36))
            draw(axes, *arguments, **keys)
            file = io.StringIO()
            figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None, "Type": None})
        svg = file.getvalue()
        return Markup(svg[svg.index("<svg") :])  # Matplotlib has escaped the text in it

    return drawn


def _short(text: object, most: int) -> str:
    shown = printable(" ".join(str(text).split()))
    return shown if len(shown) <= most else f"{shown[: most // 2 - 1]}…{shown[-most // 2 :]}"


@_chart
def curves(axes: Any, lines: Mapping[str, Sequence[tuple[int, float]]], best_step: int | None = None) -> None:
    lines = {name: points for name, points in lines.items() if points}
    for (name, points), colour in zip(lines.items(), (_BLUE, _ORANGE), strict=False):
        runs = np.array_split(np.array(points), min(len(points), _MOST_POINTS))
        axes.plot(*np.array([run.mean(0) for run in runs]).T, ".-" if len(points) < 60 else "-", c=colour, label=name)
    if best_step is not None:
        axes.axvline(best_step, c=_GREY, linestyle=":", label="best")
    axes.set_xlabel("step")
    axes.locator_params(axis="x", nbins=5, integer=True)
    if len(lines) > 1 or best_step is not None:
        axes.legend()


@_chart
def roc(axes: Any, scores: np.ndarray, is_positive: np.ndarray) -> None:
    _, *counts = metrics.by_score(-scores, is_positive, ~is_positive)
    hits, alarms = (np.append(0, np.cumsum(side)) / side.sum() for side in counts)
    kept = np.unique(np.linspace(0, len(hits) - 1, _MOST_POINTS).astype(int))
    axes.plot([0, 1], [0, 1], ":", c=_GREY)
    axes.plot(alarms[kept], hits[kept], c=_BLUE, label=f"AUC {metrics.roc_auc(scores, is_positive, ~is_positive):.4f}")
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    axes.legend(loc="lower right")


@_chart
def calibration(axes: Any, scores: np.ndarray, is_positive: np.ndarray) -> None:
    groups = np.array_split(np.argsort(scores), min(max(len(scores) // 30, 2), 20))
    predicted, actual = ([column[group].mean() for group in groups] for column in (scores, is_positive))
    axes.plot(*[[0, max(*predicted, *actual)]] * 2, ":", c=_GREY)
    axes.plot(predicted, actual, ".-", c=_BLUE)
    axes.set(xlabel="predicted probability", ylabel="share of positives")


@_chart
def confusion(axes: Any, predicted: Sequence[Any], truth: Sequence[Any]) -> None:
    """The most frequent classes, and the rest as one."""
    names, counts = np.unique(list(map(str, [*truth, *predicted])), return_counts=True)
    shown = {name: at for at, name in enumerate(sorted(names[np.argsort(-counts)[:_MOST_CLASSES]]))}
    size = len(shown) + (len(names) > len(shown))
    matrix = np.zeros((size, size), int)
    np.add.at(matrix, tuple([shown.get(str(name), size - 1) for name in side] for side in (truth, predicted)), 1)
    axes.figure.set_size_inches(2.6 + 0.36 * max(size, 5), 2.2 + 0.3 * max(size, 5))
    axes.set_position((0.32, 0.3, 0.65, 0.62))
    shares = matrix / matrix.sum(1, keepdims=True).clip(1)
    axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*matrix.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column + 0.5, row + 0.5, matrix[row, column], ha="center", va="center", c=colour, size=8)
    labels = [*(_short(name, 16) for name in shown), "(others)"][:size]
    axes.set_xticks(np.arange(size) + 0.5, labels, rotation=45, ha="right")
    axes.set_yticks(np.arange(size) + 0.5, labels)
    axes.set(xlabel="predicted", ylabel="true", ylim=(size, 0))


@_chart
def agreement(axes: Any, predicted: np.ndarray, truth: np.ndarray) -> None:
    axes.plot(*[[truth.min(), truth.max()]] * 2, ":", c=_GREY)
    axes.plot(truth[:_MOST_POINTS], predicted[:_MOST_POINTS], ".", c=_BLUE, alpha=0.4)
    shown = f" ({_MOST_POINTS:,} of the rows)" if len(truth) > _MOST_POINTS else ""
    axes.set(xlabel=f"true{shown}", ylabel="predicted")


@_chart
def trials(axes: Any, settings: Sequence[Any], scores: Sequence[float], has_ended: Sequence[bool], metric: str) -> None:
    places = list(settings)
    if not all(type(value) in (int, float) for value in settings):
        names = sorted(set(map(str, settings)))
        places = [names.index(str(value)) for value in settings]
        axes.set_xticks(range(len(names)), [_short(name, 14) for name in names], rotation=20 if len(names) > 3 else 0)
        axes.set_xlim(-0.5, len(names) - 0.5)
    elif 0 < 8 * min(settings) < max(settings):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    for wanted, name, colour in (False, "stopped", _GREY), (True, "finished", _BLUE):
        if points := [point for *point, ended in zip(places, scores, has_ended, strict=True) if ended == wanted]:
            axes.plot(*zip(*points, strict=True), "o", c=colour, label=name)
    axes.set_ylabel(_short(metric, 30))
    axes.legend()
