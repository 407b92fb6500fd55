"""The path by which released configs name this plugin."""

from plugins.parallel.zero import ZeroPlugin

__all__ = ["ZeroPlugin"]
