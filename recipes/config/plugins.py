"""Makes a run's plugins from the config, and combines what they contribute."""

from __future__ import annotations

import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from recipes.config.functions import add_to_python_path
from recipes.config.presets import ROOT, default_plugins, is_built_in
from recipes.core.config import Config
from recipes.core.errors import USER_CODE_FAILURES, Problems, UserError, described, did_you_mean, first_line
from recipes.core.layout import ParallelLayout
from recipes.core.plugin import HOOKS, Plugin
from recipes.core.quantizer import Quantizer
from recipes.core.run import Plan

Provided = TypeVar("Provided", ParallelLayout, Quantizer)
# A user's folder or file may have the name of one of these packages of ours. See tunewright/_shared_names.py.
_SHARED_PACKAGES = ("recipes", "plugins")


def load_plugins(config: Config, instances: Sequence[Plugin] = ()) -> dict[str, Plugin]:
    """Return the config's plugins and then `instances`, by name, in the order in which their hooks run."""
    problems = Problems()
    plugins = {}
    for name, entry in config.plugins.items():
        if entry is not None:
            with problems.collecting():
                plugins[name] = _instantiate(f"plugins.{name}", entry)

    for index, instance in enumerate(instances):
        if isinstance(instance, Plugin):
            name = type(instance).__name__
            if name in plugins:
                name = f"{name}_{index}"
            plugins[name] = instance
        else:
            problems.add([f"plugins= takes instances of recipes.Plugin, such as MyPlugin(), not {instance!r}."])

    for plugin in plugins.values():
        problems.add(_misspelt_hooks(type(plugin)))
    problems.raise_if_any()
    return plugins


def provided(kind: type[Provided], plugins: Iterable[Plugin | type[Plugin]] = ()) -> dict[str, Provided]:
    """Return the layouts or the quantizers, as `kind` says, that the built-in plugins and `plugins` provide, by name.

    A built-in plugin's are included even if the config replaces or removes that plugin.
    """
    built_in: list[Any] = [plugin_class(f"plugins.{name}", entry) for name, entry in default_plugins().items()]
    by_name = {}
    for plugin in (*built_in, *plugins):
        for item in plugin.provides:
            if isinstance(item, kind):
                by_name[item.name] = item
    return by_name


def missing_plugins(config: Config, plan: Plan, plugins: Mapping[str, Plugin]) -> Iterable[str]:
    """Yield a problem for each built-in plugin that was removed although a setting needs it. Replacing one is fine."""
    needed_by = {}
    if plan.quantizer.quantizes:
        needed_by["quantization"] = f"quantization={plan.quantizer.name}"
    if config.adapter.enabled:
        needed_by["adapter"] = f"adapter={config.adapter.name}"
    needed_by["precision"] = f"precision={plan.precision.value}"
    if plan.precision.value == "fp8":
        needed_by["speed"] = "precision=fp8"
    needed_by["device"] = "the choice of devices"
    if plan.layout.plugin:
        needed_by[plan.layout.plugin] = f"parallel={plan.layout.name}"

    for name, setting in needed_by.items():
        if name not in plugins:
            yield f"plugins.{name} was removed, but {setting} relies on it. Keep it, or give it a _target_ of your own."


def problems_found_by(plugin: Plugin, config: Config) -> list[str]:
    """Run the plugin's `check` hook and return the problems that it reports. A crash in it becomes a `UserError`."""
    try:
        found = plugin.check(config) or ()
        if isinstance(found, str):
            return [found]
        return list(found)
    except UserError:
        raise
    except USER_CODE_FAILURES as error:
        raise UserError(f"{type(plugin).__name__}.check failed with {described(error)}") from error


def merge_arguments(contributions: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Merge the keyword arguments that each source contributes. Raise `UserError` if two sources disagree on one."""
    merged: dict[str, Any] = {}
    set_by: dict[str, str] = {}
    conflicts = []
    for source, arguments in contributions.items():
        for name, value in arguments.items():
            if name in merged and merged[name] != value:
                conflicts.append(
                    f"{set_by[name]} sets {name}={merged[name]!r}, but {source} sets {name}={value!r}. "
                    "Take it out of one of them."
                )
            merged[name] = value
            set_by[name] = source
    if conflicts:
        raise UserError(*conflicts)
    return merged


def code_digest(plugin: Plugin) -> str:
    """Return a hash of the code of the plugin's class, since other code may give another result."""
    return hashlib.sha256(_class_code(type(plugin))).hexdigest()[:16]


def _class_code(plugin_type: type[Plugin]) -> bytes:
    """Return the source of a class, or the bytecode of its methods if the source cannot be found."""
    # For a class in a user's plugins.py, `inspect` would read our package of that name.
    if plugin_type.__module__ not in _SHARED_PACKAGES:
        with suppress(OSError, TypeError):  # a class from a notebook cell has no source file
            return inspect.getsource(plugin_type).encode()
    methods = [member for member in vars(plugin_type).values() if inspect.isfunction(member)]
    return b"".join(code_bytes(method.__code__) for method in methods)


def state_digest(plugin: Plugin) -> str:
    """Return a hash of the attributes of a plugin that was given as an instance.

    Raise `UserError` if the attributes cannot be pickled, since the plugin could then not be sent to the ranks.
    """
    try:
        return hashlib.sha256(cloudpickle.dumps(vars(plugin))).hexdigest()[:16]
    except Exception as error:
        raise UserError(
            f"{type(plugin).__name__} cannot be sent to the ranks: {first_line(error)}. "
            "Open files, locks and connections inside a hook, not in the constructor."
        ) from None


def code_bytes(code: Any) -> bytes:
    """Return the bytes to hash for a code object: its bytecode, names and constants, with those of inner functions."""
    parts = [code.co_code, repr(code.co_names).encode()]
    for constant in code.co_consts:
        if inspect.iscode(constant):
            parts.append(code_bytes(constant))
        else:
            parts.append(repr(constant).encode())
    return b"".join(parts)


def _instantiate(key: str, entry: Mapping[str, Any]) -> Plugin:
    """Make the plugin of a config entry, whose `_target_` names the class and whose other keys are its options."""
    plugin_type = plugin_class(key, entry)
    options = dict(entry)
    target = options.pop("_target_")

    signature = inspect.signature(plugin_type)
    try:
        signature.bind(**options)
    except TypeError as error:
        unknown = [name for name in options if name not in signature.parameters]
        hints = "".join(did_you_mean(name, signature.parameters) for name in unknown)
        accepted = ", ".join(signature.parameters) or "no options"
        raise UserError(f"{key}: {error}.{hints} {target} takes {accepted}.") from None

    try:
        return plugin_type(**options)
    except (TypeError, ValueError, OSError) as error:
        raise UserError(f"{key}: {target} refused its options: {first_line(error)}") from error


def plugin_class(key: str, entry: Mapping[str, Any]) -> type[Plugin]:
    """Import and return the class that a config entry's `_target_` names. `key` is the entry's key, for messages."""
    target = entry.get("_target_")
    if not isinstance(target, str) or "." not in target:
        raise UserError(f"{key} needs a class: +{key}._target_=my_file.MyPlugin")
    module_name, _, class_name = target.rpartition(".")

    add_to_python_path(ROOT)  # an editable install is not on the path
    if not is_built_in(entry):
        add_to_python_path(Path.cwd())  # `python -m` puts the current folder there, but a script does not
    if module_name.startswith("plugins."):
        _check_our_plugins_are_not_hidden()
    if module_name not in sys.modules:  # a notebook may have written it, or changed its folder, since the last run
        importlib.invalidate_caches()

    try:
        module = importlib.import_module(module_name)
        found = getattr(module, class_name, None)  # for `plugins.MyPlugin`, this is what runs a user's plugins.py
    except USER_CODE_FAILURES as error:
        raise UserError(
            f"{key}: importing {module_name} failed with {described(error)}. "
            "A plugin's file must lie in the current folder or on PYTHONPATH, and import cleanly."
        ) from error
    if found is None:
        hint = _hidden_file_hint(module_name) or did_you_mean(class_name, vars(module))
        raise UserError(f"{key}: {module_name} has no {class_name}.{hint}")
    if not (isinstance(found, type) and issubclass(found, Plugin)):
        raise UserError(f"{key}: {target} must be a subclass of recipes.Plugin.")
    return found


def _check_our_plugins_are_not_hidden() -> None:
    """Raise `UserError` if `plugins` means a user's package, as it can under `python -m recipes.COMMAND`."""
    spec = importlib.util.find_spec("plugins")
    if spec and spec.origin and Path(spec.origin).resolve().parents[1] != ROOT:
        raise UserError(
            f"{spec.origin} hides Tunewright's package of that name from Python. "
            "Use the `tunewright` command or `python -m tunewright`, which find both. In a script, import tunewright."
        )


def _hidden_file_hint(module_name: str) -> str:
    """Return advice if the current folder has a file for this module but ours is imported instead, or else ""."""
    path = module_name.replace(".", "/")
    users_file = Path(f"{path}.py")
    is_ours = (ROOT / users_file).is_file() or (ROOT / path).is_dir()
    if module_name.startswith(("recipes.", "plugins.")) and is_ours and users_file.is_file() and Path.cwd() != ROOT:
        return f" That module is Tunewright's, and it hides your {users_file}. Rename your file."
    return ""


def _misspelt_hooks(plugin_type: type[Plugin]) -> Iterable[str]:
    """Yield a problem for each public method that is not a hook, since it is probably a typo and would never run.

    Methods from a base class that is no plugin, such as a trainer callback, are allowed.
    """
    allowed = set(HOOKS)
    for base in plugin_type.__mro__:
        if not issubclass(base, Plugin):
            allowed.update(vars(base))

    for name, _ in inspect.getmembers(plugin_type, inspect.isroutine):
        if not name.startswith("_") and name not in allowed:
            yield (
                f"{plugin_type.__name__}.{name} is not a hook.{did_you_mean(name, HOOKS)} "
                f"The hooks are {', '.join(HOOKS)}; start other methods with an underscore."
            )
