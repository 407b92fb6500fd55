"""Imports a user's Python file, and finds a function in it that is named as FILE.py or FILE.py:NAME."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from recipes.core.config import expand_home
from recipes.core.errors import USER_CODE_FAILURES, UserError, described, missing_path


def find_function(key: str, named: str) -> Callable[..., Any]:
    """Return the function that the setting `key=FILE.py:NAME` or `key=FILE.py` means. `named` is the setting's value.

    Without NAME, take the file's only public function, or else the function that has the key's name.
    """
    if ".py:" in named:
        path, _, name = named.rpartition(":")
    else:
        path = named
        name = ""
    file = Path(expand_home(path))
    if not file.is_file():
        raise UserError(missing_path(key, path))
    if file.suffix != ".py":
        raise UserError(f"{key}={named}: expected FILE.py, or FILE.py:FUNCTION.")

    module = import_file(file.resolve(), f"tunewright_{key}_{file.stem}")
    public = _public_functions(module)
    if not name:
        name = public[0] if len(public) == 1 else key
    function = vars(module).get(name)
    if callable(function):
        return function

    missing = f"{path} has no function named {name}."
    if public:
        raise UserError(f"{missing} Name one of {', '.join(public)}, as in {path}:{public[0]}")
    raise UserError(f"{missing} Define one there.")


def _public_functions(module: ModuleType) -> list[str]:
    """Return the names of the public callables that the module defines itself, and does not merely import."""
    names = []
    for name, member in vars(module).items():
        if callable(member) and getattr(member, "__module__", None) == module.__name__ and not name.startswith("_"):
            names.append(name)
    return names


def import_file(file: Path, name: str) -> ModuleType:
    """Import a user's file as the module `name`. Raise `UserError` if its code fails."""
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    add_to_python_path(file.parent)  # so that the file can import the files beside it

    try:
        spec.loader.exec_module(module)
    except USER_CODE_FAILURES as error:
        raise UserError(f"importing {file} failed with {described(error)}") from error
    cloudpickle.register_pickle_by_value(module)  # the ranks could not import it by that name
    return module


def add_to_python_path(folder: Path) -> None:
    """Make a folder's modules importable. The folder goes last, so that it hides no library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
