"""Checks that a module imports only from its own package and from the rows below it."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
ROWS = [
    ["api"],
    ["training", "check"],
    ["engine"],
    ["runner", "inputs", "outputs"],
    ["models"],
    ["spec", "vision"],
    ["layers", "sampling", "grammar", "scheduler"],
    ["loading"],
    ["kernels", "distributed", "finish"],
    ["config", "request", "bounded_cache", "fork_server"],
    ["sampling_params", "adapter", "reply_format", "cores"],
    ["request_errors"],
]
WITHOUT_TORCH = {
    "scheduler",
    "finish",
    "config",
    "request",
    "sampling_params",
    "adapter",
    "reply_format",
    "cores",
    "request_errors",
}
ROW_OF = {part: row for row, parts in enumerate(ROWS) for part in parts}


def imports(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Each absolute import's line and dotted name."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from ((node.lineno, name.split(".")) for name in names)


def violations(root: Path) -> Iterator[str]:
    for file in sorted([*root.glob("mmserve/**/*.py"), *root.glob("api/**/*.py")]):
        path = file.relative_to(root)
        part = "api" if path.parts[0] == "api" else Path(path.parts[1]).stem
        if part == "__init__":
            continue
        if part not in ROW_OF:
            yield f"{path}: {part} has no row"
            continue
        for line, (package, *inner) in imports(file):
            if package == "torch" and part in WITHOUT_TORCH:
                yield f"{path}:{line}: {part} must not import torch"
            other = inner[0] if package == "mmserve" and inner else part
            if other != part and ROW_OF.get(other, -1) <= ROW_OF[part]:
                yield f"{path}:{line}: {part} must not import {other}"


if __name__ == "__main__":
    if found := list(violations(ROOT)):
        sys.exit("\n".join(found))
    print("The import layers hold.")
