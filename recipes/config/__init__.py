"""Turns a command's overrides, the presets and other tools' config files into a checked `Config`."""
