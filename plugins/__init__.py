"""Built-in plugins: one concern each, written against the same hooks as a user's."""

import pkgutil

# A user's own plugins/ has this package's name. Its modules are found after ours: on Python's path, and then in
# whatever folder is current. See tunewright/_shared_names.py.
__path__ = [*pkgutil.extend_path(__path__, __name__), "plugins"]
