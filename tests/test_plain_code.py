"""The source keeps to plain statements, in the ways that ruff has no rule for."""

import ast

import pytest

from recipes.config.presets import ROOT

pytestmark = pytest.mark.quick
SOURCE = [file for folder in ("tunewright", "recipes", "plugins", "examples") for file in (ROOT / folder).rglob("*.py")]


def is_plainly_boolean(node):
    is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    is_cast = isinstance(node, ast.Call) and ast.unparse(node.func) in ("bool", "any", "all")
    is_named_so = getattr(node, "id", getattr(node, "attr", "")).lstrip("_").startswith(("is_", "has_"))
    return isinstance(node, ast.Compare) or is_negation or is_cast or is_named_so


def trick_in(node):
    if isinstance(node, ast.NamedExpr):
        return "an assignment expression"
    if isinstance(node, ast.IfExp) and sum(isinstance(inner, ast.IfExp) for inner in ast.walk(node)) > 1:
        return "a nested conditional expression"
    is_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)
    if is_product and (is_plainly_boolean(node.left) or is_plainly_boolean(node.right)):
        return "a product with a boolean"
    if isinstance(node, ast.arg) and ast.unparse(node) == "trainer: Any":
        return "a trainer without a type"
    return None


def tricks_in(source):
    return [(node.lineno, trick_in(node)) for node in ast.walk(ast.parse(source)) if trick_in(node)]


def test_the_source_has_none_of_the_tricks():
    found = {str(file.relative_to(ROOT)): tricks_in(file.read_bytes()) for file in SOURCE}
    assert {file: tricks for file, tricks in found.items() if tricks} == {}


@pytest.mark.parametrize(
    "source", ["(a := 1)", "1 if a else 2 if b else 3", "['x'] * bool(a)", "(a > 1) * 2", "def f(trainer: Any): pass"]
)
def test_each_trick_is_recognised(source):
    assert len(tricks_in(source)) == 1
