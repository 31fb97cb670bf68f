"""What all figures share: the style, colors, axis limits and legends."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator, Sequence

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Annotation
from matplotlib.transforms import Bbox

from sketchax.report._formatting import sanitize_text

COLORS = ("#2166c4", "#e8710a", "#1a9850", "#d62f3a", "#8856c9", "#8c5a3c", "#e066b3", "#12a5b8", "#a3a012", "#3c4450")
GRAY = "#b4bac3"
FIGURE_WIDTH = 11.0
# A label's alignment and its offset in points: to the right of its point, to the left, below or above.
_LABEL_OFFSETS = {
    ("left", "center"): (6, 0),
    ("right", "center"): (-6, 0),
    ("center", "top"): (0, -6),
    ("center", "bottom"): (0, 6),
}
_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "sketchax",
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a919c",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "grid.color": "#e9ebef",
    "legend.frameon": False,
}


@contextlib.contextmanager
def use_style() -> Iterator[None]:
    """The context in which figures must be created and saved. It keeps a user's text from being parsed as TeX."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # In an SVG, the browser supplies the font.
        yield


def encode_figure(figure: Figure, image_format: str) -> bytes:
    """Returns `figure` as "png", "svg" or "pdf". An SVG has no date, so that it is reproducible."""
    buffer = io.BytesIO()
    metadata = {"Date": None} if image_format == "svg" else None
    figure.savefig(buffer, format=image_format, dpi=150, metadata=metadata)
    return buffer.getvalue()


def limit_to_inliers(axes: Axes, values: Sequence[float], required: Sequence[float], limit_name: str = "ylim") -> None:
    """Sets the limits of an axis so that far outliers do not flatten the other values.

    Args:
        axes: The axes to change.
        values: The plotted values. Those over four interquartile ranges beyond a quartile are outliers.
        required: Values that must be visible in any case.
        limit_name: "xlim" or "ylim".
    """
    finite = np.array([value for value in values if math.isfinite(value)])
    if not finite.size:
        return
    lower_quartile, upper_quartile = np.percentile(finite, [25, 75], method="nearest")
    fence = 4 * (upper_quartile - lower_quartile)
    inliers = finite[(finite >= lower_quartile - fence) & (finite <= upper_quartile + fence)]
    low = np.nanmin([*inliers, *required])
    high = np.nanmax([*inliers, *required])
    if high > low:
        margin = 0.08 * (high - low)
        axes.set(**{limit_name: (low - margin, high + margin)})


def clip_to_axis(value: float, limits: tuple[float, float], arrows: str) -> tuple[float, str]:
    """Returns the position and the marker of `value`: a dot, or one of the two `arrows` below or above `limits`."""
    position = float(np.clip(value, *limits))
    if position == value:
        return position, "o"
    return position, arrows[position < value]


def separate_labels(axes: Axes) -> None:
    """Moves each label to the side of its point where it overlaps least with the other points and labels."""
    axes.figure.draw_without_rendering()  # type: ignore[union-attr]
    labels = [text for text in axes.texts if isinstance(text, Annotation)]
    points = [axes.transData.transform(label.xy) for label in labels]
    occupied_boxes = [Bbox([point, point]).padded(5) for point in points]
    for label in labels:
        overlaps = {}
        for alignment in _LABEL_OFFSETS:
            _align_label(label, alignment)
            intersections = [Bbox.intersection(label.get_window_extent(), box) for box in occupied_boxes]
            overlaps[alignment] = sum(box.width * box.height for box in intersections if box)
        _align_label(label, min(overlaps, key=overlaps.__getitem__))
        occupied_boxes.append(label.get_window_extent())


def _align_label(label: Annotation, alignment: tuple[str, str]) -> None:
    horizontal, vertical = alignment
    label.set(position=_LABEL_OFFSETS[alignment], ha=horizontal, va=vertical)


def use_log_x_axis(axes: Axes) -> None:
    """Makes the x axis logarithmic, with ticks at 1, 2 and 5 if it spans under two decades."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    multiples = (1, 2, 5) if high < 100 * low else (1,)
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=multiples))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def add_legend(figure: Figure, entries: Sequence[tuple[str, str]]) -> None:
    """Adds a legend of `(name, color)` entries below `figure`, in as many columns as fit."""
    if not entries:
        return
    labels = [sanitize_text(name, 60) for name, _ in entries]
    handles = [Line2D([], [], color=color, linewidth=3) for _, color in entries]
    column_count = max(1, 125 // (max(map(len, labels)) + 9))
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count, handlelength=1.2)
