"""Draw the manual's plots from the benchmarks' committed data."""

import json
import re
from pathlib import Path

from matplotlib.figure import Figure

from transformers_fa2.cli.bench.finetune_plot import draw

MANUAL = Path(__file__).parents[1] / "docs/source"
SHAPE = re.compile(r"\d+ x (\d+), 32/8/128")
TOKENS = 16384
STYLES = {"ours": "o-C3", "FA3": "s--C0", "cuDNN": "^--C2", "FA2": "v--C7"}


def attention():
    data = json.loads((MANUAL / "data/attention.json").read_text("utf-8"))
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, title in zip(figure.subplots(1, 2, sharey=True), ("Forward", "Forward plus backward"), strict=True):
        rows = data["tables"][f"{title}, TFLOP/s"] + data["tables"][f"{title}, other shapes, TFLOP/s"]
        by_length = {int(found[1]): row for row in rows if (found := SHAPE.fullmatch(row["shape"]))}
        lengths = sorted(length for length in by_length if TOKENS % length == 0)
        for name in (name for name in STYLES if name in by_length[TOKENS]):
            axes.plot(lengths, [by_length[length][name] for length in lengths], STYLES[name], label=name)
        axes.set(title=title, xlabel="Tokens a row", xscale="log")
        axes.set_xticks(lengths, lengths)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right", ncols=4)
    figure.axes[0].set(ylabel="TFLOP/s", ylim=(0, None))
    figure.suptitle(f"Causal attention in bf16, {TOKENS:,} tokens, heads 32/8/128, {data['environment']['device']}")
    figure.savefig(MANUAL / "attention.png", dpi=110)


def finetune():
    data = json.loads((MANUAL / "data/finetune-13b.json").read_text("utf-8"))
    ((title, rows),) = data["tables"].items()
    draw(f"{title}, {data['environment']['device']}", rows, MANUAL / "finetune.png")


if __name__ == "__main__":
    attention()
    finetune()
