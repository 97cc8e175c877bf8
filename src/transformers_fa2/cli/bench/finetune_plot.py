"""The fine-tuning matrix as bars. Importing this needs matplotlib."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from ..report import Row, cell

QUANTITIES = {"s a step": "Seconds a step", "peak, GB": "Peak memory, GB"}


def check_target(path: Path) -> None:
    if not path.parent.is_dir():
        raise ValueError(f"the folder of {path} does not exist")
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path} does not end as an image's name does, in .png or .svg for example")


def draw(title: str, rows: list[Row], path: Path) -> None:
    """A column for each base, and a row for each quantity that was measured."""
    bases, modes, names = (list(dict.fromkeys(row[key] for row in rows)) for key in ("base", "compile", "attention"))
    quantities = [key for key in QUANTITIES if any(row.get(key) for row in rows)] or ["s a step"]
    size = max(1.5 + 3 * len(bases), 8), 1 + (0.6 + 0.2 * len(names) * len(modes)) * len(quantities)
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(quantities), len(bases), sharex="row", sharey=True, squeeze=False)
    height = 0.8 / len(modes)
    for line, key in zip(grid, quantities, strict=True):
        for axes, base in zip(line, bases, strict=True):
            for index, mode in enumerate(modes):
                cells = [row for row in rows if (row["base"], row["compile"]) == (base, mode)]
                places = [names.index(row["attention"]) + (index + 0.5) * height - 0.4 for row in cells]
                bars = axes.barh(places, [row.get(key) or 0 for row in cells], height, label=f"compile {mode}")
                labels = [row.get("note", "").partition(":")[0] or cell(row.get(key)) for row in cells]
                axes.bar_label(bars, labels, padding=2, fontsize=8)
            axes.set(title=base, xlabel=QUANTITIES[key], xmargin=0.15)
            axes.set_yticks(range(len(names)), names)
    grid[0, 0].invert_yaxis()
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=len(modes))
    figure.suptitle(title, parse_math=False, wrap=True, fontsize=11)
    figure.savefig(path, dpi=110)
