"""Functions in a user's own file, named as FILE.py or FILE.py:NAME."""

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
    """Without a name, it is the file's only public function, or the one that is named as the key is."""
    path, _, name = named.rpartition(":") if ".py:" in named else (named, "", "")
    if not (file := Path(expand_home(path))).is_file():
        raise UserError(missing_path(key, path))
    if file.suffix != ".py":
        raise UserError(f"{key}={named}: expected FILE.py, or FILE.py:FUNCTION.")
    members = vars(module := import_file(file.resolve(), f"tunewright_{key}_{file.stem}"))
    own = [
        word
        for word, member in members.items()
        if callable(member) and getattr(member, "__module__", None) == module.__name__ and not word.startswith("_")
    ]
    if not callable(function := members.get(name or (own[0] if len(own) == 1 else key))):
        fix = f"Name one of {', '.join(own)}, as in {path}:{own[0]}" if own else "Define one there."
        raise UserError(f"{path} has no function named {name or key}. {fix}")
    return function


def import_file(file: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    assert spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path += [str(file.parent)] * (str(file.parent) not in sys.path)  # for the files beside it
    try:
        spec.loader.exec_module(module)
    except USER_CODE_FAILURES as error:
        raise UserError(f"importing {file} failed with {described(error)}") from error
    cloudpickle.register_pickle_by_value(module)  # the ranks could not import it by that name
    return module
