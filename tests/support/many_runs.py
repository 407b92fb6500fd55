"""A user's script under a launcher: several runs, one after another, on the same ranks."""

import json
import sys

import recipes

if __name__ == "__main__":
    for recipe, *overrides in json.loads(sys.argv[1]):
        recipes.train(recipe, overrides)
