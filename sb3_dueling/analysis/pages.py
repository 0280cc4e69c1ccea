"""Self-contained HTML pages."""

import base64
import io
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, Formatter

from sb3_dueling.analysis.formatting import format_number
from sb3_dueling.files import atomic_write

# Okabe and Ito's palette, which stays distinct for color-blind readers, with gray in place of its pale yellow
COLORS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", "#999999")
STEPS_LABEL = "Agent steps"


class _TickFormatter(Formatter):
    """Each tick's whole value. Matplotlib's default moves a factor and an offset to the corner of the plot."""

    def __call__(self, value: float, position: int | None = None) -> str:
        assert self.axis is not None
        is_rounding_error = abs(value) < 1e-9 * np.ptp(self.axis.get_view_interval())
        return f"{0 if is_rounding_error else value:z,.9g}"


def create_figure(*axis_labels: tuple[str, str], height: float = 3.4) -> tuple[Figure, list[Axes]]:
    """A row of plots, one for each pair of x and y labels."""
    figure = Figure(figsize=(9, height), layout="constrained")
    plots = list(figure.subplots(1, len(axis_labels), squeeze=False)[0])
    for plot, (x_label, y_label) in zip(plots, axis_labels, strict=True):
        # A feature's name may contain dollar signs.
        plot.set_xlabel(x_label, parse_math=False)
        plot.set_ylabel(y_label)
        plot.grid(alpha=0.25)
        plot.spines[["top", "right"]].set_visible(False)
        plot.locator_params("x", nbins=max(10 // len(axis_labels), 4))
        plot.xaxis.set_major_formatter(EngFormatter(sep="") if x_label == STEPS_LABEL else _TickFormatter())
        plot.yaxis.set_major_formatter(_TickFormatter())
    return figure, plots


def _encode_data_uri(source: Figure | Path) -> str:
    """``source`` is a figure, or an MP4 file."""
    if isinstance(source, Path):
        return "data:video/mp4;base64," + base64.b64encode(source.read_bytes()).decode()
    image = io.BytesIO()
    source.savefig(image, format="svg", dpi=150)
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def write_page(path: Path, template_name: str, **context: object) -> None:
    templates = Environment(loader=PackageLoader("sb3_dueling.analysis"), autoescape=True, undefined=StrictUndefined)
    templates.filters |= {"data_uri": _encode_data_uri, "number": format_number}
    with atomic_write(path) as stream:
        stream.write(templates.get_template(template_name).render(context).encode())
