"""Tells a key of the user's own, such as `paths.data`, from a misspelt key of ours.

A key is the user's if one of their files defines it, or if something refers to it. Such keys reach a run only through
interpolation, so they are left out of its `Config`.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from recipes.config.hydra_app import dotted
from recipes.config.keys import NO_HINT, key_problem, known_keys, top_level_names
from recipes.config.overrides import key_of
from recipes.config.redirects import PEER_KEYS, REPLACED_KEYS
from recipes.core.errors import Problems, UserError
from recipes.core.run import Recipe

# The key in `${a.b}`, in `${.b}`, and in the resolvers of OmegaConf's that take a key, as `${oc.select:a.b,0}` does.
_REFERENCE = re.compile(r"""\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+):\s*['"]?)?(\.*)([\w.-]+)(?![\w.:-])""")
# Each of these is like a setting of ours or of another tool, but many projects have a label or a folder of that name.
_EVERYDAY_NAMES = {"name", "project", "run_name", "debug", "stage", "mode", "token", "log_level", "data_dir"}
_OTHER_NAMES = {"adapter": ("lora", "peft")}  # that other tools have for our sections
_SIMILAR = 0.8  # by difflib's ratio
_SHORT_NAME = 5  # letters. One wrong letter in such a name is as likely to make another word, as in `nodes` and `notes`
_STEM = 4  # letters that `training` and `data` share with `train` and `dataset`


@dataclass(frozen=True)
class UserKeys:
    """The keys that a user's files define, that the command sets, and that either refers to."""

    defined: frozenset[str]
    typed: frozenset[str]
    referred: frozenset[str]

    @classmethod
    def of(cls, files: Iterable[Mapping[str, Any]], overrides: Iterable[str] = ()) -> UserKeys:
        """Return the user's keys, given the settings of each of their files by dotted keys, and their overrides."""
        typed = {key_of(override): override for override in overrides}
        defined: set[str] = set()
        referred = set(references(typed))
        for settings in files:
            defined.update(settings)
            referred.update(references(settings))
        return cls(frozenset(defined), frozenset(typed), frozenset(referred))

    def are_used_by(self, override: str) -> bool:
        """Return whether an override's value refers to a key of the user's, as `dataset.path=${paths.data}` does."""
        for key in references({key_of(override): override}):
            section = key.partition(".")[0]
            if section not in top_level_names() and (section in self.defined or key in self.typed):
                return True
        return False

    def is_referred_to(self, key: str) -> bool:
        """Return whether something refers to the key, or to a key inside it, or to a section of the user's with it."""
        if any(_is_within(reference, key) for reference in self.referred):
            return True
        is_in_our_section = key.partition(".")[0] in top_level_names()
        return not is_in_our_section and any(_is_within(key, reference) for reference in self.referred)

    def check_typed(self, recipe: Recipe, override: str, groups: Sequence[str]) -> None:
        """Raise `UserError` unless an override sets a key of ours or of the user's.

        As in Hydra, a `+` adds a key, but only to a section that the user's files have. A misspelt key may also
        have been meant as one of the config `groups`.
        """
        key = key_of(override)
        section = key.partition(".")[0]
        adds = override.startswith("+")
        problem = key_problem(recipe, key)
        if problem is None or self.is_referred_to(key):
            return
        if section in top_level_names():
            raise UserError(problem)
        if key in self.defined or (adds and section in self.defined):
            return

        candidates = {*self.defined, *self.referred, *groups, *known_keys(recipe)}
        similar = difflib.get_close_matches(key, sorted(candidates), n=1, cutoff=_SIMILAR)
        if similar and key_problem(recipe, similar[0]) is None:  # one of ours, which `problem` has weighed already
            similar = []
        if similar and problem.startswith("unknown key"):
            problem = f"unknown key {key}. Did you mean {similar[0]}?"
        elif adds and problem.endswith(NO_HINT):
            problem += f" A key of your own must be in one of your files, or be used somewhere as ${{{key}}}."
        raise UserError(problem)

    def our_settings(self, recipe: Recipe, config: DictConfig) -> dict[str, Any]:
        """Return a config as resolved dictionaries, without the user's keys and without Hydra's section.

        A key of the user's is resolved only if one of ours needs it. Raise `UserError` for each top-level key that is
        more likely a mistake for one of ours.
        """
        problems = Problems()
        settings = {}
        unresolved: Any = OmegaConf.to_container(config)
        for name, value in unresolved.items():
            if name in top_level_names():
                settings[name] = self._without_variables(recipe, name, _resolved(config, name))
            elif name != "hydra" and not self.is_referred_to(str(name)):
                problems.add(self._problems_of_unused(recipe, str(name), value))
        problems.raise_if_any()
        return settings

    def _without_variables(self, recipe: Recipe, section: str, value: Any) -> Any:
        """Return one of our sections without the keys that the user keeps in it in order to refer to them."""
        if not isinstance(value, dict):
            return value
        kept = {}
        for name, inner in value.items():
            key = f"{section}.{name}"
            if not (self.is_referred_to(key) and key_problem(recipe, key)):
                kept[name] = inner
        return kept

    def _problems_of_unused(self, recipe: Recipe, name: str, value: Any) -> Iterator[str]:
        """Yield why a top-level key to which nothing refers cannot be taken for the user's, if it cannot."""
        if value and isinstance(value, dict) and (name == "experiment" or _holds_only_our_sections(recipe, value)):
            yield (
                f"a file of the group {name} needs `# @package _global_` as its first line to have any effect. "
                "Hydra misses that line after a `---` or a byte order mark."
            )
        elif name.partition(".")[0] in top_level_names():
            section, _, rest = name.partition(".")
            yield f"{name} has no effect in a file of Hydra's. Write `{section}:`, and below it an indented `{rest}:`."
        elif name not in self.defined:
            yield key_problem(recipe, name) or f"unknown key {name}. {NO_HINT}"
        else:
            advice = _advice_if_meant_as_ours(recipe, name, value)
            if advice:
                yield f"{advice} If {name} is your own, refer to it as ${{{name}}}, or give it another name."


def references(settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield the dotted key that each interpolation in these settings refers to. The settings have dotted keys too."""
    for key, value in settings.items():
        if isinstance(value, dict):  # whose values are listed under their own keys
            continue
        for dots, name in _REFERENCE.findall(str(value)):
            start = []
            if dots:  # the first dot stands for the key's own section, and each further dot goes up one level
                start = key.split(".")[: -len(dots)]
            yield ".".join([*start, name.rstrip(".")])


def keys_that_follow(config: DictConfig, given: Iterable[str]) -> set[str]:
    """Return the keys whose values depend on a `given` key of the user's, as `train.seed: ${seed}` does on `seed`."""
    causes = {key for key in given if key.partition(".")[0] not in {*top_level_names(), "hydra"}}
    if not causes:
        return set()

    unresolved: Any = OmegaConf.to_container(config)
    links = [(key, reference) for key, value in dotted(unresolved).items() for reference in references({key: value})]
    found: set[str] = set()
    while causes:
        cause = causes.pop()
        followers = {key for key, reference in links if _is_within(reference, cause) or _is_within(cause, reference)}
        causes.update(followers - found)
        found.update(followers)
    return found


def _is_within(key: str, section: str) -> bool:
    """Return whether a dotted key is `section` itself, or lies inside it."""
    return f"{key}.".startswith(f"{section}.")


def _resolved(config: DictConfig, name: str) -> Any:
    """Return one top-level value of a config as plain data, with its interpolations resolved."""
    value = config[name]
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    return value


def _holds_only_our_sections(recipe: Recipe, value: Mapping[Any, Any]) -> bool:
    """Return whether a mapping looks like the top of a config: it has only our names, and a setting in one of them."""
    has_setting = "hydra" in value or any("." in key for key in dotted(value).keys() & known_keys(recipe))
    return has_setting and value.keys() <= {*top_level_names(), "hydra"}


def _advice_if_meant_as_ours(recipe: Recipe, name: str, value: Any) -> str | None:
    """Return which key of ours an unused top-level key was probably meant to be, or None if it is like none.

    Such a key would change nothing, while its user believes that it does.
    """
    copies_ours = any(key.partition(".")[0] in top_level_names() for key in references({name: value}))
    if value is None or copies_ours or name in _EVERYDAY_NAMES:
        return None

    known = known_keys(recipe)
    if not isinstance(value, dict):
        if name in {*(key.rpartition(".")[2] for key in known), *REPLACED_KEYS, *PEER_KEYS}:
            return key_problem(recipe, name)
        for key in sorted(known):
            if "_" in name and _is_one_slip_from(name, key.rpartition(".")[2]):
                return f"unknown key {name}. Did you mean {key}?"

    inner_names = value if isinstance(value, dict) else ()
    for ours in sorted({*top_level_names(), "hydra"}):
        is_like_section = name.lower()[:_STEM] == ours[:_STEM] or name in _OTHER_NAMES.get(ours, ())
        has_its_keys = is_like_section and any(f"{ours}.{inner}" in known for inner in inner_names)
        if has_its_keys or name.lower() == ours or _is_one_slip_from(name, ours):
            return f"unknown key {name}. Did you mean {ours}?"
    return None


def _is_one_slip_from(typed: str, name: str) -> bool:
    """Return whether `typed` is `name` with a letter left out, added or moved, or in a longer name a wrong letter."""
    edits = sum(not letter.startswith(" ") for letter in difflib.ndiff(typed, name))
    if edits == 2 and len(typed) == len(name):
        return sorted(typed) == sorted(name) or len(name) > _SHORT_NAME
    return edits == 1
