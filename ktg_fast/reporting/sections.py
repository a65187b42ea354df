"""What a report is made of. Every string here is text, and the template escapes it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .canvas import as_url, shortened


@dataclass
class Section:
    title: str
    text: str = ""
    pictures: list[tuple[str, str]] = field(default_factory=list)  # caption and URL
    headings: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
    wide: bool = False  # its pictures stand one above the other

    def showing(self, figure: Figure, caption: str = "") -> "Section":
        self.pictures.append((caption, as_url(figure)))
        return self


def chart(x: str, y: str, size: tuple[float, float] = (5.4, 3.2)) -> tuple[Figure, Axes]:
    figure = Figure(size)
    axes = figure.subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    return figure, axes


def legend(axes: Axes, names: Sequence[str]) -> None:
    """By position, because Matplotlib hides a label that begins with an underscore."""
    axes.legend(axes.get_lines()[: len(names)], [shortened(name, 30) for name in names], fontsize=8, loc="lower right")
