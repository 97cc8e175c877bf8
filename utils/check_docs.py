"""Check that the manual's tables are the committed data, that its links resolve, and that `_toctree.yml` is whole.

A table stands between `<!-- data {...} -->` and `<!-- end -->`. The JSON object names `files` in docs/source/data, the
start of a `table`'s title, and optionally the values that rows must have (`where`), columns to `drop`, and `labels`
for the files. `--fix` writes the tables.
"""

import json
import re
import sys
from pathlib import Path

from transformers_fa2.cli.report import cell

ROOT = Path(__file__).parents[1]
MANUAL = ROOT / "docs/source"
BLOCK = re.compile(r"(<!-- data (\{[^\n]*\}) -->\n).*?(<!-- end -->)", re.DOTALL)
VERSIONS = ("torch", "triton", "transformers", "cudnn")


def render(files, table="", where=None, drop=(), labels=None):
    rows, commands, machines = [], [], []
    for index, name in enumerate(files):
        data = json.loads((MANUAL / "data" / f"{name}.json").read_text("utf-8"))
        found = next(rows for title, rows in data["tables"].items() if title.startswith(table))
        label = {"": labels[index]} if labels else {}
        rows += [label | row for row in found if (where or {}).items() <= row.items()]
        commands.append("`{}`".format(re.sub(r" --json \S+", "", data["command"])))
        facts = data["environment"]
        machines.append(", ".join([facts["device"], *(f"{key} {facts[key]}" for key in VERSIONS if key in facts)]))
    columns = [column for column in dict.fromkeys(key for row in rows for key in row) if column not in drop]
    lines = [columns, ["---"] * len(columns), *([cell(row.get(column)) for column in columns] for row in rows)]
    sources = "".join(f"- {line}\n" for line in (*commands, *dict.fromkeys(machines)))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{sources}"


def faults(fix):
    pages = sorted(MANUAL.rglob("*.md"))
    listed = set(re.findall(r"local: (\S+)", (MANUAL / "_toctree.yml").read_text("utf-8")))
    for name in sorted(listed ^ {page.relative_to(MANUAL).with_suffix("").as_posix() for page in pages}):
        yield f"_toctree.yml and docs/source disagree on {name}"
    for page in (*ROOT.glob("*.md"), *pages):
        text = page.read_text("utf-8")
        for target in re.findall(r"\]\(([^):#]+)[)#]", text):
            if not (page.parent / target).exists():
                yield f"{page}: {target} does not exist"
        rendered = BLOCK.sub(lambda block: block[1] + render(**json.loads(block[2])) + block[3], text)
        if rendered != text and fix:
            page.write_text(rendered, "utf-8")
        elif rendered != text:
            yield f"{page}: a table differs from its data; run `make docs`"


if __name__ == "__main__":
    sys.exit("\n".join(faults(fix="--fix" in sys.argv)) or None)
