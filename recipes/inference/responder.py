"""How a finished run answers prompts, shared by `chat`, `predict`, `evaluate`, `serve` and an export's checks.

An export has the same rules in Jinja and in Go, and its checks hold them to this module.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from recipes.answers.thoughts import PROMPT_TAIL_TOKENS, Preamble, preamble_after
from recipes.core.errors import RunError
from recipes.data.prompt_rules import PromptRules
from recipes.data.rules_of_run import classes_of, prompt_of_several_columns, prompt_rules_of, schema_of
from recipes.images.vision import Vision
from recipes.inference.prompting import Prompter
from recipes.inference.schemas import Schema, json_rule
from recipes.run_folder.finished_run import FinishedRun

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from recipes.inference.constraints import Constraint
    from recipes.inference.generation import Reply
    from recipes.inference.grammars import Grammars

_BUILDING_GRAMMARS = threading.Lock()


class Responder:
    """Builds prompts as the run's rows were built, and decodes their replies.

    - A prompt gets the run's system message, `dataset.prompt` and switches, by its `PromptRules`.
    - If the run learnt classes, the reply is the likeliest of them.
    - With a schema, the answer is JSON that fits it. A model that thinks may think first.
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
        schema: Schema | None = None,
    ) -> None:
        """`rules` replace the run's own prompt rules. Without `takes_classes`, a classifier answers in free text.

        `schema` is what `chosen_schema` returned. It takes the place of the run's classes.
        """
        self.schema = schema
        self._built_grammars: Grammars | None = None
        self._run = run
        self._vision = vision
        self.prompter = Prompter(tokenizer, rules or prompt_rules_of(run), vision)
        self.classes: dict[str, list[int]] = {}  # the tokens of each class, by its name
        if takes_classes and schema is None:
            names = classes_of(run)
            if names:
                self.classes = dict(zip(names, self.prompter.reply_ids(names, run.stop_token_ids), strict=True))

    def __getstate__(self) -> dict[str, Any]:
        """Return what is pickled for a replica, which builds its own grammars."""
        return vars(self) | {"_built_grammars": None}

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
        """Return the model's reply to each prompt: JSON that fits the schema, one of the run's classes, or free text.

        `freely` asks for free text in any case. `on_text` is called with each new piece of the first prompt's reply.
        """
        from recipes.inference.classes import classify
        from recipes.inference.generation import Reply, generate

        tokenizer = self.prompter.tokenizer
        if freely or (not self.classes and self.schema is None):
            return generate(model, tokenizer, prompts, max_new_tokens, temperature, on_text, self._vision)
        if temperature or not self.classes:
            constraints = [self.default_constraint(prompt) for prompt in prompts]
            return generate(model, tokenizer, prompts, max_new_tokens, temperature, on_text, self._vision, constraints)

        chosen = classify(model, prompts, self.classes, self._vision, needs_probability=with_probability)
        replies = []
        for name, probability in chosen:
            reported = probability if with_probability else None
            replies.append(Reply(name, has_ended=True, ids=self.classes[name], probability=reported))
        if on_text:
            on_text(replies[0].text)
        return replies

    def constraint(self, rule: str, prompt: Sequence[int]) -> Constraint:
        """Return a new constraint for one reply to `prompt`. Its answer matches the Lark expression `rule`.

        Raise `UserError` if the rule cannot be enforced. Several threads may call this at once.
        """
        return self.grammars().constraint(rule, self._preamble(prompt))

    def fits(self, schema: Schema, prompt: Sequence[int], reply: Sequence[int]) -> bool:
        """Return whether a model that is held to `schema` could write these tokens of a reply to `prompt`."""
        constraint = self.constraint(json_rule(schema), prompt)
        try:
            for token in reply:
                constraint.advance(token)
        except RunError:
            return False
        return True

    def default_constraint(self, prompt: Sequence[int]) -> Constraint | None:
        """Return a new constraint that holds a reply to the schema or to any of the classes, if there is either."""
        from recipes.inference.constraints import OneOfReplies

        if self.schema is not None:
            return self.constraint(json_rule(self.schema), prompt)
        if self.classes:
            return OneOfReplies(self.classes.values())
        return None

    def grammars(self) -> Grammars:
        """Return the maker of grammar constraints, which is built on first use."""
        from recipes.inference.grammars import Grammars

        with _BUILDING_GRAMMARS:
            if self._built_grammars is None:
                self._built_grammars = Grammars(self.prompter.tokenizer, self._run.stop_token_ids)
            return self._built_grammars

    def _preamble(self, prompt: Sequence[int]) -> Preamble:
        """Return what the reply to a prompt may have before its answer.

        A model may think if it learnt to, if its template has a switch that the prompt shows, or if the run taught it
        no replies. A model that learnt replies without thoughts may write only the markers that its template does.
        """
        tokenizer = self.prompter.tokenizer
        learnt = self._run.record.run
        template = str(tokenizer.chat_template or "")
        thinks = learnt.has_thoughts or not learnt.longest_reply
        if template and self.prompter.template.thinking.on:
            thinking = self.prompter.template.thinking
            # Gemma's prompt ends alike with its switch on and off. Others close an empty thought when it is off.
            thinks = not (thinking.has_own_channel and self.prompter.rules.switches == thinking.off)

        prompt_tail = tokenizer.decode(prompt[-PROMPT_TAIL_TOKENS:])
        preamble = preamble_after(prompt_tail, template, thinks=thinks)
        if learnt.has_thoughts and not preamble.closer:  # its rows had the tags, which its template does not know
            return preamble_after(prompt_tail, "<think>", thinks=True)
        return preamble

    def notes(self) -> Iterator[str]:
        """Yield notes for someone who types a message, on how it becomes a prompt and how it is answered."""
        template = self.prompter.rules.template
        multi_column_prompt = prompt_of_several_columns(self._run)
        if template:
            yield f"each message is put into the run's dataset.prompt, {str(template)!r}"
        elif multi_column_prompt:
            yield f"the run's prompts were built from several columns, so write each message as {multi_column_prompt!r}"
        yield from self.notes_on_replies()

    def notes_on_replies(self) -> Iterator[str]:
        """Yield a note for the user if replies are limited to the run's classes or to a schema."""
        if self.schema is not None and self.schema == schema_of(self._run):
            yield "each answer is JSON in the shape of the run's training replies; schema=false frees it"
        elif self.schema is not None:
            yield "each answer is JSON that fits the schema in the file"
        if self.classes:
            yield f"each answer is one of the run's {len(self.classes)} labels; classes=false frees it"


def default_token_limit(run: FinishedRun, least: int) -> int:
    """Return the default limit on a reply's tokens.

    It is the largest of `least`, the run's `max_completion_length`, and twice the longest reply that the run learnt.
    """
    return max(least, run.record.max_completion_length, 2 * run.record.run.longest_reply)
