"""Draw the manual's plots from the benchmarks' committed data."""

import json
import re
from pathlib import Path

from matplotlib.figure import Figure

from transformers_fa2.cli.bench.finetune_plot import draw

MANUAL = Path(__file__).parents[1] / "docs/source"
SHAPE = re.compile(r"\d+ x (\d+), (\d+/\d+/\d+)")
STYLES = {"ours": "oC3", "FA3": "sC0", "cuDNN": "^C2", "FA2": "vC7"}


def attention():
    """The drawn shapes differ in their heads as well as their length, so no line joins them."""
    data = json.loads((MANUAL / "data/attention.json").read_text("utf-8"))
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    for axes, title in zip(figure.subplots(1, 2, sharey=True), ("Forward", "Forward plus backward"), strict=True):
        rows = [row for row in data["tables"][f"{title}, TFLOP/s"] if SHAPE.fullmatch(row["shape"])]
        for name, style in STYLES.items():
            if rates := {place: row[name] for place, row in enumerate(rows) if row.get(name)}:
                axes.plot(list(rates), list(rates.values()), style, label=name, zorder=3 if name == "ours" else 2)
        labels = [SHAPE.sub(r"\1, \2", row["shape"]) for row in rows]
        axes.set(title=title, xlabel="Tokens a row, heads/KV heads/head size")
        axes.set_xticks(range(len(rows)), labels, rotation=60, ha="right", rotation_mode="anchor", fontsize=8)
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right", ncols=4)
    figure.axes[0].set(ylabel="TFLOP/s", ylim=(0, None))
    figure.suptitle(f"Causal attention in bf16, called from Python, {data['environment']['device']}")
    figure.savefig(MANUAL / "attention.png", dpi=110)


def finetune():
    data = json.loads((MANUAL / "data/finetune-13b.json").read_text("utf-8"))
    ((title, rows),) = data["tables"].items()
    draw(f"{title}, {data['environment']['device']}", rows, MANUAL / "finetune.png")


if __name__ == "__main__":
    attention()
    finetune()
