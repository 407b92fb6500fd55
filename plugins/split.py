"""The path by which released configs name this plugin."""

from plugins.parallel.split import SplitPlugin

__all__ = ["SplitPlugin"]
