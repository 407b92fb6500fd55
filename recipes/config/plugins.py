"""Makes a run's plugins from the config, and combines what they contribute."""

from __future__ import annotations

import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from recipes.config.presets import ROOT, default_plugins, is_built_in
from recipes.core.config import Config
from recipes.core.errors import USER_CODE_FAILURES, Problems, UserError, described, did_you_mean, first_line
from recipes.core.layout import ParallelLayout
from recipes.core.plugin import HOOKS, Plugin
from recipes.core.quantizer import Quantizer
from recipes.core.run import Plan

Provided = TypeVar("Provided", ParallelLayout, Quantizer)


def load_plugins(config: Config, instances: Sequence[Plugin] = ()) -> dict[str, Plugin]:
    """The config's plugins and then the given ones, by name, in the order in which their hooks run."""
    problems = Problems()
    plugins = {}
    for name, entry in config.plugins.items():
        if entry is not None:
            with problems.collecting():
                plugins[name] = _instantiate(f"plugins.{name}", entry)
    for number, instance in enumerate(instances):
        if isinstance(instance, Plugin):
            name = type(instance).__name__
            plugins[f"{name}_{number}" if name in plugins else name] = instance
        else:
            problems.add([f"plugins= takes instances of recipes.Plugin, such as MyPlugin(), not {instance!r}."])
    for plugin in plugins.values():
        problems.add(_misspelt_hooks(type(plugin)))
    problems.raise_if_any()
    return plugins


def provided(kind: type[Provided], plugins: Iterable[Plugin | type[Plugin]] = ()) -> dict[str, Provided]:
    """The layouts or quantizers by name. A built-in plugin's are among them even if it was replaced or removed."""
    built_in: list[Any] = [plugin_class(f"plugins.{name}", entry) for name, entry in default_plugins().items()]
    return {one.name: one for plugin in (*built_in, *plugins) for one in plugin.provides if isinstance(one, kind)}


def missing_plugins(config: Config, plan: Plan, plugins: Mapping[str, Plugin]) -> Iterable[str]:
    """A built-in plugin may be replaced, but not removed while a setting relies on it."""
    relying = {
        "quantization": plan.quantizer.quantizes and f"quantization={plan.quantizer.name}",
        "adapter": config.adapter.enabled and f"adapter={config.adapter.name}",
        "precision": f"precision={plan.precision.value}",
        "speed": plan.precision.value == "fp8" and "precision=fp8",
        "device": "the choice of devices",
        plan.layout.plugin: plan.layout.plugin and f"parallel={plan.layout.name}",
    }
    for name, setting in relying.items():
        if setting and name not in plugins:
            yield f"plugins.{name} was removed, but {setting} relies on it. Keep it, or give it a _target_ of your own."


def problems_found_by(plugin: Plugin, config: Config) -> list[str]:
    try:
        found = plugin.check(config) or ()
        return [found] if isinstance(found, str) else list(found)
    except UserError:
        raise
    except USER_CODE_FAILURES as error:
        raise UserError(f"{type(plugin).__name__}.check failed with {described(error)}") from error


def merge_arguments(contributions: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The union of each source's arguments. Two sources that disagree on one stop the run."""
    merged: dict[str, Any] = {}
    sources: dict[str, str] = {}
    conflicts = []
    for source, arguments in contributions.items():
        for name, value in arguments.items():
            if name in merged and merged[name] != value:
                conflicts.append(
                    f"{sources[name]} sets {name}={merged[name]!r}, but {source} sets {name}={value!r}. "
                    "Take it out of one of them."
                )
            merged[name], sources[name] = value, source
    if conflicts:
        raise UserError(*conflicts)
    return merged


def code_digest(plugin: Plugin) -> str:
    """Changes when a plugin's code does, since its result may then change too."""
    try:
        code = inspect.getsource(type(plugin)).encode()
    except (OSError, TypeError):  # a class from a notebook cell has no source file
        methods = [member for member in vars(type(plugin)).values() if inspect.isfunction(member)]
        code = b"".join(code_bytes(method.__code__) for method in methods)
    return hashlib.sha256(code).hexdigest()[:16]


def state_digest(plugin: Plugin) -> str:
    """Changes with the attributes of a plugin that was handed over as an instance. It must survive pickling."""
    try:
        return hashlib.sha256(cloudpickle.dumps(vars(plugin))).hexdigest()[:16]
    except Exception as error:
        raise UserError(
            f"{type(plugin).__name__} cannot be sent to the ranks: {first_line(error)}. "
            "Open files, locks and connections inside a hook, not in the constructor."
        ) from None


def code_bytes(code: Any) -> bytes:
    constants = (code_bytes(item) if inspect.iscode(item) else repr(item).encode() for item in code.co_consts)
    return code.co_code + repr(code.co_names).encode() + b"".join(constants)


def _instantiate(key: str, entry: Mapping[str, Any]) -> Plugin:
    options, made_by = dict(entry), plugin_class(key, entry)
    target = options.pop("_target_")
    signature = inspect.signature(made_by)
    try:
        signature.bind(**options)
    except TypeError as error:
        hints = "".join(
            did_you_mean(name, signature.parameters) for name in options if name not in signature.parameters
        )
        takes = ", ".join(signature.parameters) or "no options"
        raise UserError(f"{key}: {error}.{hints} {target} takes {takes}.") from None
    try:
        return made_by(**options)
    except (TypeError, ValueError, OSError) as error:
        raise UserError(f"{key}: {target} refused its options: {first_line(error)}") from error


def plugin_class(key: str, entry: Mapping[str, Any]) -> type[Plugin]:
    if not isinstance(target := entry.get("_target_"), str) or "." not in target:
        raise UserError(f"{key} needs a class: +{key}._target_=my_file.MyPlugin")
    module_name, _, class_name = target.rpartition(".")
    # `python -m` puts the current folder on the path, and a script does not. An editable install is not on it either.
    folders = [ROOT] if is_built_in(entry) else [ROOT, Path.cwd()]
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]
    if module_name.startswith("plugins."):
        _check_not_hidden()
    if module_name not in sys.modules:  # a notebook may have written it, or changed its folder, since the last run
        importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except USER_CODE_FAILURES as error:
        raise UserError(
            f"{key}: importing {module_name} failed with {described(error)}. "
            "A plugin's file must lie in the current folder or on PYTHONPATH, and import cleanly."
        ) from error
    found = getattr(module, class_name, None)
    if found is None:
        raise UserError(f"{key}: {module_name} has no {class_name}.{did_you_mean(class_name, vars(module))}")
    if not (isinstance(found, type) and issubclass(found, Plugin)):
        raise UserError(f"{key}: {target} must be a subclass of recipes.Plugin.")
    return found


def _check_not_hidden() -> None:
    found = importlib.util.find_spec("plugins")
    if found and found.origin and Path(found.origin).resolve().parents[1] != ROOT:
        raise UserError(
            f"{found.origin} hides Tunewright's package of that name from Python. "
            "Use the `tunewright` command, which finds both, or `python -P`."
        )


def _misspelt_hooks(kind: type[Plugin]) -> Iterable[str]:
    foreign = {name for base in kind.__mro__ if not issubclass(base, Plugin) for name in vars(base)}
    for name, _ in inspect.getmembers(kind, inspect.isroutine):
        if not name.startswith("_") and name not in HOOKS and name not in foreign:
            yield (
                f"{kind.__name__}.{name} is not a hook.{did_you_mean(name, HOOKS)} "
                f"The hooks are {', '.join(HOOKS)}; start other methods with an underscore."
            )
