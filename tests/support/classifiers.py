"""The evaluation of a classifier, written by hand."""

import json

from tests.support.folders import write_evaluation


def write_classifier_evaluation(folder, answers):
    """`answers` has each sample's probability, and whether it is right."""
    write_evaluation(folder)
    file = folder / "evaluations" / "held-out.json"
    content = json.loads(file.read_text())
    (sample,) = content["samples"]
    content["samples"] = [sample | {"probability": chance, "is_right": is_right} for chance, is_right in answers]
    content["labels"] = {"each": {}, "confusion": {}}
    file.write_text(json.dumps(content))
