"""Draws plots as PNG and PDF files."""

import io
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import matplotlib
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from PIL import Image

from lowtide.report.section import Plot
from lowtide.report.style import RC, WIDTH_IN
from lowtide_core.allocator import fewer_collections
from lowtide_core.processes.children import follow_parent, process_context, starting_children
from lowtide_core.processes.watchdog import WATCHDOG

_DPI = 300
_inherited: list[Plot] = []  # in a worker. A plot holds closures, so it comes with the fork and is not pickled


def plot_files(plots: Sequence[Plot], *, with_pdf: bool, workers: int = 1) -> dict[str, bytes]:
    """By their paths in a report's folder. Where processes cannot fork, it uses one worker."""
    context, workers = process_context(), min(workers, len(plots))
    if workers < 2 or context.get_start_method() != "fork":
        drawn = [draw(plot, with_pdf=with_pdf) for plot in plots]
    else:
        with fewer_collections(), ProcessPoolExecutor(workers, context, _start_worker, (plots,)) as pool:
            with starting_children(context):
                results = pool.map(_draw_inherited, range(len(plots)), [with_pdf] * len(plots))
            drawn = list(results)
    return {
        f"figures/{plot.name}.{kind}": content
        for plot, files in zip(plots, drawn, strict=True)
        for kind, content in zip(("png", "pdf"), files, strict=True)
        if content
    }


def _start_worker(plots: Sequence[Plot]) -> None:
    follow_parent(WATCHDOG)
    _inherited[:] = plots


def _draw_inherited(index: int, with_pdf: bool) -> tuple[bytes, bytes]:
    return draw(_inherited[index], with_pdf=with_pdf)


def draw(plot: Plot, *, with_pdf: bool) -> tuple[bytes, bytes]:
    """The PNG and the PDF. Matplotlib's settings are global, so call it from one thread at a time."""
    png, pdf = io.BytesIO(), io.BytesIO()
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()  # a user's matplotlibrc may ask for TeX, or for a dark theme
        matplotlib.rcParams.update(RC)
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the tables still show such a name
        figure = Figure((WIDTH_IN, plot.height_in), _DPI, layout="constrained")
        canvas = FigureCanvasAgg(figure)
        plot.draw(figure)
        ConstrainedLayoutEngine().execute(figure)
        figure.set_layout_engine(None)  # laid out once, where savefig would draw each format twice
        pixels, size = canvas.print_to_buffer()  # type: ignore[no-untyped-call]
        Image.frombytes("RGB", size, pixels, "raw", "RGBX").save(png, "png", dpi=(_DPI, _DPI), compress_level=4)
        if with_pdf:
            figure.savefig(pdf, format="pdf", metadata={"Title": plot.title, "CreationDate": None})
    return png.getvalue(), pdf.getvalue()
