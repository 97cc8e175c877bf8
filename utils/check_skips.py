"""Check that every skip in the tests gives a reason, and that docs/source/testing.md lists exactly those reasons."""

import ast
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/source/testing.md"
SKIPS = {"skip", "skipif", "skipIf", "skipUnless", "skipTest", "SkipTest", "importorskip", "xfail", "expectedFailure"}


def is_skip(node):
    return getattr(node, "attr", None) in SKIPS or getattr(node, "id", None) in SKIPS


def skips(path):
    """Yields the line and the reason of each skip. The reason is None unless it is a literal string."""
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
    for node in filter(is_skip, nodes):
        call = calls.get(node)
        given = [*call.args[-1:], *(word.value for word in call.keywords if word.arg == "reason")] if call else []
        reason = getattr(given[-1], "value", None) if given else None
        yield node.lineno, reason if isinstance(reason, str) and reason else None


def faults():
    section = PAGE.read_text("utf-8").partition("\n## Skips\n")[2].partition("\n## ")[0]
    listed = set(re.findall(r'^\| "(.+?)" \|', section, re.MULTILINE))
    used = set()
    for path in sorted((ROOT / "tests").rglob("*.py")):
        for line, reason in skips(path):
            used.add(reason)
            if reason is None:
                yield f"{path}:{line}: a skip needs a literal reason"
            elif reason not in listed:
                yield f'{path}:{line}: "{reason}" is not listed in {PAGE.name}'
    yield from (f'{PAGE.name} lists "{reason}", which no test uses' for reason in sorted(listed - used))


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
