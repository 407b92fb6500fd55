"""The one way in which a finished run is asked: by `chat`, `predict`, `evaluate`, `serve` and an export's checks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from recipes.data.prompt_rules import PromptRules
from recipes.data.rules_of_run import classes_of, prompt_of_several_columns, prompt_rules_of
from recipes.images.vision import Vision
from recipes.inference.prompting import Prompter
from recipes.run_folder.finished_run import FinishedRun

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from recipes.inference.generation import Reply


class Responder:
    """Builds prompts as the run's rows were built, and decodes their replies.

    - A prompt gets the run's system message, `dataset.prompt` and switches, by its `PromptRules`.
    - If the run learnt classes, the reply is the likeliest of them.
    - Any other reply is greedy, without the publisher's sampling and penalties, and says whether it was cut.
    """

    def __init__(
        self,
        run: FinishedRun,
        tokenizer: PreTrainedTokenizerBase,
        vision: Vision | None = None,
        *,
        rules: PromptRules | None = None,
        takes_classes: bool = True,
    ) -> None:
        self._run, self._vision = run, vision
        self.prompter = Prompter(tokenizer, rules or prompt_rules_of(run), vision)
        self.classes: dict[str, list[int]] = {}  # with the tokens of each
        if takes_classes and (names := classes_of(run)):
            self.classes = dict(zip(names, self.prompter.reply_ids(names, run.stop_token_ids), strict=True))

    def replies(
        self,
        model: Any,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        *,
        freely: bool = False,
        with_probability: bool = False,
        temperature: float = 0.0,
        on_text: Callable[[str], None] | None = None,
    ) -> list[Reply]:
        """`freely` sets the classes aside. `on_text` hears each new piece of the first prompt's reply."""
        from recipes.inference.classes import classify
        from recipes.inference.generation import Reply, generate

        tokenizer, vision = self.prompter.tokenizer, self._vision
        if freely or not self.classes:
            return generate(model, tokenizer, prompts, max_new_tokens, temperature, on_text, vision)
        if temperature:
            among_classes = self.generation_arguments(model, prompts[0], samples=True)
            return generate(model, tokenizer, prompts, max_new_tokens, temperature, on_text, vision, **among_classes)
        chosen = classify(model, prompts, self.classes, self._vision, needs_probability=with_probability)
        if on_text:
            on_text(chosen[0][0])
        return [Reply(name, True, self.classes[name], share if with_probability else None) for name, share in chosen]

    def generation_arguments(self, model: Any, prompt: Sequence[int], *, samples: bool) -> dict[str, Any]:
        """What makes transformers' `generate` answer one prompt with its likeliest class, or sample a class."""
        from recipes.inference.classes import classify

        if not self.classes:
            return {}
        allowed = list(self.classes.values())
        if not samples:
            ((likeliest, _),) = classify(model, [prompt], self.classes, self._vision)
            allowed = [self.classes[likeliest]]

        def next_tokens(row: int, ids: Any) -> list[int]:
            written = ids[len(prompt) :].tolist()
            going_on = (tokens[len(written) :] for tokens in allowed if tokens[: len(written)] == written)
            return sorted({rest[0] for rest in going_on if rest}) or allowed[0][-1:]

        return {"prefix_allowed_tokens_fn": next_tokens}

    def notes(self) -> Iterator[str]:
        """What someone who types a message should know of how it is answered."""
        template, setting = self.prompter.rules.template, prompt_of_several_columns(self._run)
        if template:
            yield f"each message is put into the run's dataset.prompt, {str(template)!r}"
        elif setting:
            yield f"the run's prompts were built from several columns, so write each message as {setting!r}"
        yield from self.notes_on_replies()

    def notes_on_replies(self) -> Iterator[str]:
        if self.classes:
            yield f"each answer is one of the run's {len(self.classes)} labels; classes=false frees it"


def token_limit(run: FinishedRun, least: int) -> int:
    """How long a reply may be where its caller does not say: twice the longest that the run learnt, or `least`."""
    return max(least, run.record.max_completion_length, 2 * run.record.run.longest_reply)
