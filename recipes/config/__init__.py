"""From a command's overrides and the presets to a checked `Config`."""
