"""A few combinations of settings that hold every pair of their values: a covering array, built greedily."""

import itertools
import random


def pairs_of(axes, *, triples=()):
    """Each is a set of (axis, value). Of the axes named in `triples`, every three values count too."""
    groups = [*itertools.combinations(axes, 2), *triples]
    return [
        frozenset(zip(names, values, strict=True))
        for names in groups
        for values in itertools.product(*(axes[name] for name in names))
    ]


def covering(axes, wanted, refused, seed):
    """Those that cover the most come first. None has a refused pair, which would leave its other pairs untried."""
    chance, combinations = random.Random(seed), []
    missing = [pair for pair in wanted if not has_any(pair, refused)]
    while missing:
        tries = (_filled(chance.choice(missing), axes, missing, refused, chance) for _ in range(100))
        best = max(itertools.islice(filter(None, tries), 5), key=lambda values: sum(pair <= values for pair in missing))
        combinations.append(best)
        missing = [pair for pair in missing if not pair <= best]
    return combinations


def has_any(values, pairs):
    return any(pair <= values for pair in pairs)


def _filled(values, axes, missing, refused, chance):
    for name in chance.sample(list(axes), len(axes)):
        if name not in dict(values):
            choices = (values | {(name, value)} for value in chance.sample(list(axes[name]), len(axes[name])))
            allowed = [choice for choice in choices if not has_any(choice, refused)]
            if not allowed:
                return None
            values = max(allowed, key=lambda choice: sum(pair <= choice for pair in missing))
    return values
