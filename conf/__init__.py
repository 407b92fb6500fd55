"""Hydra's config files. This module makes them package data."""

import pkgutil

# Python prefers this package to a user's conf/ that has no __init__.py. Keep the modules in that folder importable.
__path__ = pkgutil.extend_path(__path__, __name__)
