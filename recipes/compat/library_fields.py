"""The fields of TRL's and PEFT's config classes, read from their source.

Importing those classes imports torch and takes seconds; a misspelt key should be answered at once. Reading the
installed source keeps the answer true to the installed version, which a list kept here would not be.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import importlib.util
import inspect
import re
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from recipes.compat.checks import are_tested, untested
from recipes.core.errors import UserError, did_you_mean

# For each library, the files that define its config classes.
_SOURCES = {
    "trl": ("trainer/*_config.py", "experimental/*/*_config.py"),
    "transformers": ("training_args.py",),
    "peft": ("config.py", "tuners/lora/config.py"),
}
# How an error message names each type.
_TYPE_IN_WORDS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "Literal": "text",
    "list": "a list such as [a,b]",
    "dict": "a map such as {a:1}",
}
# For each type of value, the names in an annotation that accept it.
_ACCEPTED_BY = {
    bool: {"bool"},
    int: {"int", "float"},
    float: {"float"},
    str: {"str", "Literal"},
    list: {"list"},
    dict: {"dict"},
}


class _Definition(NamedTuple):
    """A library's config class as parsed source, and the name of the module that has it."""

    module: str
    node: ast.ClassDef


def package_folder(package: str) -> Path:
    """Return the folder of an installed package, without importing the package."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}")
    return Path(spec.origin).parent


@functools.cache
def library_fields(config_class: str | type) -> dict[str, str]:
    """Return each field of a config class, inherited ones too, with its annotation as text.

    A library's class is given by its name, and is not imported. A user's own class is given as the class itself.
    """
    if isinstance(config_class, type):
        return {name: str(annotation) for name, annotation in declared_types(config_class).items()}

    node = _definition(config_class).node
    fields: dict[str, str] = {}
    for base in _config_bases(node):
        fields |= library_fields(base)
    for statement in node.body:
        if isinstance(statement, ast.AnnAssign):
            fields[ast.unparse(statement.target)] = ast.unparse(statement.annotation)
    return fields


def declared_types(config_class: type) -> dict[str, Any]:
    """Return the annotation of each field. A field's `type` will not do, since TRL's parser narrows that in place."""
    annotations: dict[str, Any] = {}
    for ancestor in reversed(config_class.__mro__):
        annotations.update(inspect.get_annotations(ancestor))
    return {field.name: annotations[field.name] for field in dataclasses.fields(config_class)}


def declared_default(config_class: str | type, name: str) -> Any:
    """Return the default of one field of a config class, or None if it has none. A library's class is not imported."""
    if isinstance(config_class, type):
        return field_defaults(config_class).get(name)

    node = _definition(config_class).node
    for statement in node.body:
        if isinstance(statement, ast.AnnAssign) and ast.unparse(statement.target) == name and statement.value:
            # The value is either a literal, or a call such as `field(default=literal, ...)`.
            keywords = {keyword.arg: keyword.value for keyword in getattr(statement.value, "keywords", ())}
            return ast.literal_eval(keywords.get("default", statement.value))
    for base in _config_bases(node):
        if name in library_fields(base):
            return declared_default(base, name)
    return None


def own_fields(config_class: str | type) -> set[str]:
    """Return the names of the fields that a user's subclass adds to a library's config class."""
    if not isinstance(config_class, type):
        return set()
    names: set[str] = set()
    for ancestor in config_class.__mro__:
        package = ancestor.__module__.partition(".")[0]
        if package not in _SOURCES:
            names.update(vars(ancestor).get("__annotations__", ()))
    return names


def field_defaults(config_class: str | type) -> dict[str, Any]:
    """Return the default of each field of a config class that has a plain one. This imports the class."""
    fields = dataclasses.fields(import_config_class(config_class))
    return {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}


def import_config_class(config_class: str | type) -> Any:
    """Return the config class itself, importing it from its library if it is given by name."""
    if isinstance(config_class, type):
        return config_class
    module = importlib.import_module(_definition(config_class).module)
    return getattr(module, config_class)


def expected_type_if_wrong(value: Any, annotation: str) -> str | None:
    """Return None if `value` fits a field with this annotation. Otherwise say in words what the field takes."""
    names = set(re.findall(r"\w+", annotation))
    if value is None and names & {"None", "Optional"}:
        return None
    if names & _ACCEPTED_BY.get(type(value), set()):
        return None
    if type(value) is dict and any(name.endswith("Config") for name in names):  # a map may stand for a nested config
        return None

    expected = []
    for name, words in _TYPE_IN_WORDS.items():
        if name in names and words not in expected:
            expected.append(words)
    if not expected:
        return annotation
    return " or ".join(expected)


def torch_build() -> dict[str, Any]:
    """Return the variables of `torch.version`, such as `cuda` and `hip`, without importing torch."""
    return runpy.run_path(str(package_folder("torch") / "version.py"))


def _config_bases(node: ast.ClassDef) -> list[str]:
    """Return the names of a parsed class's base classes that are config classes too."""
    bases = [ast.unparse(base) for base in node.bases]
    return [base for base in bases if "Config" in base or "Arguments" in base]


@functools.cache
def _definition(name: str) -> _Definition:
    """Find the config class of this name in the libraries' source. Raise a `UserError` if there is none."""
    known: list[str] = []
    for module, source in _config_sources():
        known += re.findall(r"\nclass (\w+Config)\(", source)
        if f"\nclass {name}" not in source:  # parsing is slow
            continue
        for node in ast.parse(source).body:
            if isinstance(node, ast.ClassDef) and node.name == name:
                return _Definition(module, node)

    if not are_tested():
        raise untested(f"a config class named {name}")
    same_but_for_case = [known_name for known_name in known if known_name.lower() == name.lower()]
    hint = did_you_mean(name, same_but_for_case or known)
    raise UserError(f"config_class={name} is not one of TRL's.{hint} Or give your own class.")


def _config_sources() -> Iterator[tuple[str, str]]:
    """Yield the name and the source text of each library module that defines config classes."""
    for package, patterns in _SOURCES.items():
        root = package_folder(package)
        for pattern in patterns:
            for file in sorted(root.glob(pattern)):
                module = ".".join(file.relative_to(root.parent).with_suffix("").parts)
                yield module, file.read_text(encoding="utf-8")
