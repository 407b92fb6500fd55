"""Both models' replies side by side, and how much tuning changed them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from recipes.answers.words import change_between
from recipes.evaluate.grader import ComparedModel, Grader
from recipes.evaluate.intervals import Sample
from recipes.evaluate.runner import ModelResults, RunInputs
from recipes.images.locator import image_for_report
from recipes.inference.generation import Reply


def samples_of(grader: Grader, base: ComparedModel, is_right: Mapping[int, bool]) -> list[dict[str, Any]]:
    """Return the JSON's `samples`: each question with its reference and both replies."""
    samples = []
    for position, question in enumerate(grader.questions):
        before = base.results.replies[position]
        after = grader.tuned.results.replies[position]
        reference = None
        if grader.has_good_reference(question):
            reference = _shown_text(question.reference)
        sample: dict[str, Any] = {
            "prompt": grader.prompts[position],
            "reference": reference,
            "base": _shown_text(before),
            "tuned": _shown_text(after),
            "origin": grader.data.origins[question.row],
            "is_right": is_right.get(position),
            "ended": after.has_ended,
            "probability": after.probability,
            "change": change_between(before.text, after.text),
        }
        if question.prompt.images:
            sample["images"] = [image_for_report(image) for image in question.prompt.images]
        samples.append(sample)
    return samples


def changes_of(base: Sequence[Reply], tuned: Sequence[Reply]) -> dict[str, Any]:
    """Return the JSON's `changes`: how many free replies differ from the other model's, and their mean length."""
    prompts = Sample(range(len(tuned)))
    has_changed = [before.text != after.text for before, after in zip(base, tuned, strict=True)]
    return {
        "replies": len(tuned),
        "changed": sum(has_changed),
        "share": asdict(prompts.wilson(has_changed)),
        "tokens": {
            "base": asdict(prompts.mean([len(reply.ids) for reply in base]).at_least(0)),
            "tuned": asdict(prompts.mean([len(reply.ids) for reply in tuned]).at_least(0)),
        },
    }


def general_samples_of(inputs: RunInputs, base: ModelResults, tuned: ModelResults) -> list[dict[str, Any]]:
    """Return each general prompt with both models' replies and its drift. The replies that changed most come first."""
    if not len(base.general_replies) == len(tuned.general_replies) == len(tuned.drift):
        return []

    samples: list[dict[str, Any]] = []
    chats = zip(inputs.general_questions, base.general_replies, tuned.general_replies, tuned.drift, strict=True)
    for question, before, after, drift in chats:
        sample = {
            "prompt": inputs.prompt_text(question),
            "base": _shown_text(before),
            "tuned": _shown_text(after),
            "drift": drift / question.reference_tokens,
        }
        samples.append(sample)
    return sorted(samples, key=lambda sample: (sample["base"] == sample["tuned"], -sample["drift"]))


def _shown_text(reply: Reply) -> str:
    """Return a reply's text, with a mark after it if it was cut short."""
    if reply.has_ended:
        return reply.text
    return reply.text + " [...]"
