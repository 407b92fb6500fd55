"""The fields of TRL's and PEFT's config classes, read from their source.

Importing those classes imports torch and takes seconds; a misspelt key should be answered at once. Reading the
installed source keeps the answer true to the installed version, which a list kept here would not be.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import importlib.util
import re
import runpy
from pathlib import Path
from typing import Any

from recipes.compat.checks import are_tested, untested
from recipes.core.errors import UserError, did_you_mean

_SOURCES = {
    "trl": ("trainer/*_config.py", "experimental/*/*_config.py"),
    "transformers": ("training_args.py",),
    "peft": ("config.py", "tuners/lora/config.py"),
}
_WORDS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "Literal": "text",
    "list": "a list such as [a,b]",
    "dict": "a map such as {a:1}",
}


def package_folder(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}")
    return Path(spec.origin).parent


@functools.cache
def library_fields(config_class: str | type) -> dict[str, str]:
    """Each field, with its annotation. A library's class is given by its name."""
    if isinstance(config_class, type):
        return {field.name: str(field.type) for field in dataclasses.fields(config_class)}
    node, fields = _definition(config_class)[1], dict[str, str]()
    for base in map(ast.unparse, node.bases):
        fields |= library_fields(base) if re.search("Config|Arguments", base) else {}
    annotated = (line for line in node.body if isinstance(line, ast.AnnAssign))
    return fields | {ast.unparse(line.target): ast.unparse(line.annotation) for line in annotated}


def declared_default(config_class: str | type, name: str) -> Any:
    """Of one field, without importing a library's class."""
    if isinstance(config_class, type):
        return field_defaults(config_class).get(name)
    node = _definition(config_class)[1]
    for line in node.body:
        if isinstance(line, ast.AnnAssign) and ast.unparse(line.target) == name and line.value:
            arguments = {word.arg: word.value for word in getattr(line.value, "keywords", ())}
            return ast.literal_eval(arguments.get("default", line.value))
    bases = (base for base in map(ast.unparse, node.bases) if re.search("Config|Arguments", base))
    return next((declared_default(base, name) for base in bases if name in library_fields(base)), None)


def own_fields(config_class: str | type) -> set[str]:
    """Those that a user's subclass adds."""
    classes = config_class.__mro__ if isinstance(config_class, type) else ()
    own = (one for one in classes if one.__module__.partition(".")[0] not in _SOURCES)
    return {name for one in own for name in vars(one).get("__annotations__", ())}


def field_defaults(config_class: str | type) -> dict[str, Any]:
    fields = dataclasses.fields(imported(config_class))
    return {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}


def imported(config_class: str | type) -> Any:
    if isinstance(config_class, type):
        return config_class
    return getattr(importlib.import_module(_definition(config_class)[0]), config_class)


@functools.cache
def _definition(name: str) -> tuple[str, ast.ClassDef]:
    """The module that has a class, and the class."""
    known = list[str]()
    for package, patterns in _SOURCES.items():
        root = package_folder(package)
        for file in (file for pattern in patterns for file in sorted(root.glob(pattern))):
            source = file.read_text(encoding="utf-8")
            known += re.findall(r"\nclass (\w+Config)\(", source)
            for node in ast.parse(source).body if f"\nclass {name}" in source else ():
                if isinstance(node, ast.ClassDef) and node.name == name:
                    return ".".join(file.relative_to(root.parent).with_suffix("").parts), node
    if are_tested():
        hint = did_you_mean(name, [one for one in known if one.lower() == name.lower()] or known)
        raise UserError(f"config_class={name} is not one of TRL's.{hint} Or give your own class.")
    raise untested(f"a config class named {name}")


def expected_instead(value: Any, annotation: str) -> str | None:
    """What a field with this annotation takes, in words, if `value` cannot be that."""
    names = set(re.findall(r"\w+", annotation))
    if value is None and names & {"None", "Optional"}:
        return None
    fitting = {
        bool: {"bool"},
        int: {"int", "float"},
        float: {"float"},
        str: {"str", "Literal"},
        list: {"list"},
        dict: {"dict", *(name for name in names if name.endswith("Config"))},
    }
    if names & fitting.get(type(value), set()):
        return None
    return " or ".join(dict.fromkeys(words for name, words in _WORDS.items() if name in names)) or annotation


def torch_build() -> dict[str, Any]:
    """What `torch.version` has, such as `cuda` and `hip`."""
    return runpy.run_path(str(package_folder("torch") / "version.py"))
