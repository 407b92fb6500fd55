"""Lets our packages `recipes` and `plugins` share their names with a user's own folders and files.

Python looks in a script's folder first, so a user's `recipes/` or `plugins.py` would hide our package. We therefore
import our two packages by their paths, and let each fall back on the user's code for any name that it lacks:

- A module such as `plugins.mine` is found because each package's `__init__.py` adds the user's folder to `__path__`.
- A name that is defined in the user's `plugins/__init__.py` or `plugins.py` is found by `_Fallback`.

`conf` needs none of this, since the presets are read by path.
"""

import importlib.util
import pkgutil
import re
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[1]  # of the checkout, or of the installed packages


def claim_package_names() -> None:
    """Make `recipes` and `plugins` mean our packages in this process, even if the user's were imported first."""
    for package in ("recipes", "plugins"):
        our_names = _our_names(package)
        _report_clashes(package, our_names)

        users_module = None
        if not _is_ours(sys.modules.get(package)):
            users_module = sys.modules.get(package)
            _import_by_path(package)
        vars(sys.modules[package]).setdefault("__getattr__", _Fallback(package, our_names, users_module))


class _Fallback:
    """The `__getattr__` of one of our packages. It looks a name up in the user's module of the package's name."""

    def __init__(self, package: str, our_names: set[str], users_module: ModuleType | None) -> None:
        self._package = package
        self._our_names = our_names
        self._users_module = users_module

    def __call__(self, name: str) -> object:
        # `from recipes import pipeline` asks for the attribute first, and imports our module only if there is none.
        if name not in self._our_names and not name.startswith("__"):
            if self._users_module is None:
                self._import_if_it_may_define(name)
            if self._users_module is not None:
                return getattr(self._users_module, name)
        raise AttributeError(f"module {self._package!r} has no attribute {name!r}")

    def _import_if_it_may_define(self, name: str) -> None:
        """Run the user's file, but only if its text mentions `name` or has an `import *`.

        Libraries such as pickle try names on every imported module, which must not start an unrelated script.
        """
        spec = _find_users(self._package)
        if spec is None or spec.loader is None or spec.origin is None:
            return
        source = Path(spec.origin).read_text(encoding="utf-8", errors="replace")
        if not re.search(rf"\b{re.escape(name)}\b|import \*", source):
            return

        self._users_module = importlib.util.module_from_spec(spec)  # set first, as the file may import from itself
        try:
            spec.loader.exec_module(self._users_module)
        except BaseException:
            self._users_module = None
            raise


def _our_names(package: str) -> set[str]:
    """Return the names inside one of our packages that a user's module cannot have too."""
    names = {module.name for module in pkgutil.iter_modules([str(ROOT / package)])} - {"__main__"}
    if package == "recipes":
        names.add("train")  # the function
    return names


def _report_clashes(package: str, our_names: set[str]) -> None:
    """Warn of each module of the user's that one of ours hides, and raise `ImportError` if it is imported already."""
    spec = _find_users(package)
    if spec is None or spec.submodule_search_locations is None:
        return
    folders = list(spec.submodule_search_locations)
    for name in sorted(our_names & {module.name for module in pkgutil.iter_modules(folders)}):
        clash = f"Tunewright has a {package}.{name} too, so Python cannot import your {name} in {folders[0]}."
        fix = f"Rename yours, for example to my_{name}."
        imported = sys.modules.get(f"{package}.{name}")
        if imported is not None and not _is_ours(imported):
            raise ImportError(f"{package}.{name} was imported from {folders[0]}, but Tunewright needs that name. {fix}")
        warnings.warn(f"{clash} {fix}", stacklevel=1)


def _find_users(package: str) -> ModuleSpec | None:
    """Return what Python would import under this name if Tunewright were not installed."""
    return PathFinder.find_spec(package, [folder for folder in sys.path if Path(folder).resolve() != ROOT])


def _is_ours(module: ModuleType | None) -> bool:
    file = getattr(module, "__file__", None)
    if module is None or file is None:
        return False
    return Path(file).resolve().is_relative_to(ROOT / module.__name__.partition(".")[0])


def _import_by_path(package: str) -> None:
    spec = importlib.util.spec_from_file_location(package, ROOT / package / "__init__.py")
    assert spec
    assert spec.loader
    sys.modules[package] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[package])
