"""The path by which released configs name this plugin."""

from plugins.parallel.fsdp import FsdpPlugin

__all__ = ["FsdpPlugin"]
