"""How a run is computed: pure functions of the config and a described machine."""
