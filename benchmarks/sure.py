"""How often the promise of `predict min_accuracy=` holds, over resamplings of real predictions.

    python benchmarks/sure.py PREDICTIONS.csv [EARLIER.csv ...] [--label label] [--steps N]

Each file is what `predict` wrote for the same labelled rows, which the run has not seen: the first with the run's last
weights, and any others with earlier checkpoints. A resampling draws some rows to pick the threshold on, and tries it on
all the rest. With several files, the drawn rows also choose the checkpoint: the one that gets the most of them right,
and of those the surest. `--steps` is the number of steps that the run scored, if that is more than the files.
"""

import argparse

import numpy
import pandas

from recipes.answers.coverage import Graded, coverage_curve
from recipes.predict.choice import Choice
from recipes.predict.threshold import RISK, pick_threshold, rows_needed

RESAMPLINGS = 200
CASES = [(30, 0.8), (30, 0.95), (60, 0.9), (100, 0.95), (200, 0.95), (360, 0.95), (360, 0.98)]  # rows, and accuracy


def read_answers(file, label):
    table = pandas.read_csv(file, dtype={label: str, "prediction": str})
    return pandas.DataFrame({"probability": table.probability, "is_right": table.prediction == table[label]})


def curve_of(answers):
    return coverage_curve(map(Graded, answers.probability.tolist(), answers.is_right.tolist()))


def with_margin(curve, accuracy, risk):
    return pick_threshold(curve, accuracy, risk)


def without_margin(curve, accuracy, risk):
    """What a user would read off the curve: the lowest threshold at which the drawn rows have the accuracy."""
    return next((point for point in reversed(curve) if point.accuracy >= accuracy), None)


def resample(checkpoints, steps, rows, accuracy, pick):
    """For each resampling that made a promise: the share of the other rows that is sure, and whether it held there."""
    random = numpy.random.default_rng(0)
    outcomes = []
    for _ in range(RESAMPLINGS):
        drawn, others = numpy.split(random.permutation(len(checkpoints[0])), [rows])
        scores = [(one.is_right[drawn].sum(), one.probability[drawn].sum()) for one in checkpoints]
        chosen = scores.index(max(scores))
        risk = RISK * Choice(steps, is_earlier_step=chosen > 0, runs=1).share_of_risk

        curve = curve_of(checkpoints[chosen].iloc[drawn])
        sure = pick(curve, accuracy, risk)
        if sure is None:
            continue
        tried = checkpoints[chosen].iloc[others]
        if sure != curve[-1]:
            tried = tried[tried.probability >= sure.threshold]
        outcomes.append((len(tried) / len(others), tried.is_right.mean() >= accuracy))
    return outcomes


def described(outcomes):
    if not outcomes:
        return "no promise"
    shares, held = zip(*outcomes, strict=True)
    return f"{len(held)} promises, {sum(held)} held ({numpy.mean(held):.1%}), {numpy.mean(shares):.0%} of rows sure"


def follow_advice(answers, rows, accuracy):
    """Where no promise is made, draw as many new rows as are asked for, and see whether those make one."""
    random = numpy.random.default_rng(0)
    asked, promises = [], 0
    for _ in range(RESAMPLINGS):
        curve = curve_of(answers.sample(rows, random_state=random))
        needed = pick_threshold(curve, accuracy) is None and rows_needed(curve, accuracy, RISK)
        if needed:
            asked.append(needed)
            promises += bool(
                pick_threshold(curve_of(answers.sample(needed, replace=True, random_state=random)), accuracy)
            )
    return f"{len(asked)} asked for rows, {numpy.median(asked):.0f} at the median, and {promises} then made a promise"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--label", default="label")
    parser.add_argument("--steps", type=int, default=0)
    options = parser.parse_args()
    checkpoints = [read_answers(file, options.label) for file in options.files]
    steps = max(options.steps, len(checkpoints))

    for file, answers in zip(options.files, checkpoints, strict=True):
        print(f"{file}: {answers.is_right.mean():.1%} of {len(answers):,} rows are right")
    for rows, accuracy in CASES:
        print(f"{rows} rows, min_accuracy={accuracy}")
        for pick in (with_margin, without_margin):
            print(f"  {pick.__name__}: {described(resample(checkpoints, steps, rows, accuracy, pick))}")
    print(f"30 rows, min_accuracy=0.95: {follow_advice(checkpoints[0], 30, 0.95)}")


if __name__ == "__main__":
    main()
