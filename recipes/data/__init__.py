"""From a source to the tokens that are trained on: read, normalise, render and label, audit."""
