"""What everything else builds on: the typed config, plugins, errors, launching and the run folder."""
