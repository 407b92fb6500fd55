"""No test runs the benchmarks, so this one notices when a name that they import has moved."""

import ast
import pkgutil
from pathlib import Path


def test_what_they_import_exists():
    files = sorted((Path(__file__).parents[1] / "benchmarks").glob("*.py"))
    imports = [
        node for file in files for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)
    ]
    ours = [node for node in imports if node.module.startswith(("recipes", "plugins"))]
    assert all(pkgutil.resolve_name(f"{node.module}.{name.name}") is not None for node in ours for name in node.names)
    assert ours
