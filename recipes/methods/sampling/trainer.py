"""The trainer of a method that learns from replies which the model samples."""

from __future__ import annotations

import functools
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from datasets import Dataset

from recipes.compat.online import loading_no_reference, set_reference
from recipes.compat.vllm_engine import sample_in_vllm, starting_vllm
from recipes.core.rows import Row
from recipes.core.run import NO_LOSS, Run
from recipes.methods.sampling.sampler import METRICS, Sampler, Samples
from recipes.methods.sampling.settings import vllm_context_length
from recipes.models.hub import folder_of_model
from recipes.training.batches import padded_batch
from recipes.training.reference import settle_reference_adapter
from recipes.training.step_trainer import StepTrainer
from recipes.training.steps import NUMBER, NumberedRows, Step, StepLoader
from recipes.training.weighted_means import WeightedMeans


class SamplingTrainer(StepTrainer, metaclass=ABCMeta):
    """Goes before one of TRL's online trainers among a class's bases, and replaces that trainer's sampling.

    TRL would sample for the rows of one micro-batch on one rank. Here `roll_out` gets a whole step's rows on all ranks.
    """

    batches_bring_samples = True

    def __init__(
        self,
        run: Run,
        model: torch.nn.Module,
        *,
        args: Any,
        reference: torch.nn.Module | None = None,
        data_collator: Callable[[list[Row]], dict[str, Any]] | None = None,
        **arguments: Any,
    ) -> None:
        """Make the trainer. `reference` is the frozen copy that a KL term needs when the model has no adapter.

        `data_collator` makes the batch that TRL's loss takes, of rows that `roll_out` has returned. Without one,
        batches have the form of `prompts_and_completions`.
        """
        with ExitStack() as workarounds:
            if reference is not None:
                workarounds.enter_context(loading_no_reference(args))
            if args.use_vllm and args.vllm_mode == "colocate":
                args.vllm_max_model_length = vllm_context_length(run.config, run.model, run.data)
                workarounds.enter_context(starting_vllm(model, folder_of_model(run.model), args.device))
            super().__init__(run, model, args=args, **arguments)
        if reference is not None:
            set_reference(self, reference)
        settle_reference_adapter(run, model)

        self.data_collator = data_collator or prompts_and_completions
        # A row's number is a part of its replies' seeds.
        self.train_dataset = NumberedRows(self.train_dataset)
        if self.eval_dataset is not None:
            self.eval_dataset = NumberedRows(self.eval_dataset)
        self._held_out_groups: list[list[Row]] = []

    @abstractmethod
    def roll_out(self, rows: list[Row], *, trains: bool) -> list[list[Row]]:
        """Return for each row the rows to learn from in its place. All ranks call this together, with all the rows.

        A returned row may have `METRICS`, whose means are logged. Held-out rows that have them are scored by those
        alone, with no forward pass.
        """

    def sample(self, rows: Sequence[Row], copies: int, *, trains: bool) -> Samples:
        """Sample `copies` replies to each row. All ranks call this together, and get the same."""
        step = self.state.global_step if trains else None
        return Samples(rows, self.sampler.replies(rows, copies, step), self.eos_token_ids, step)

    @property
    def sampler(self) -> Sampler:
        engine = functools.partial(sample_in_vllm, self) if self.use_vllm else None
        return Sampler(self.rank_state, self.args, self.eos_token_ids, engine)

    def heaviest(self, rows: list[Row]) -> list[Row]:
        """Return each row with the longest reply that it could get, as often as replies are sampled for it."""
        copies = self.run.recipe.memory(self.run.config, self.run.plan).samples
        sampler = self.sampler
        return [sampler.longest(row) for row in rows] * copies

    def complete_rows(self, rows: list[Row], *, trains: bool) -> list[Row]:
        """Return the rows that `roll_out` makes of a step's. Held-out rows were rolled out before the evaluation."""
        if trains:
            groups = self.roll_out(rows, trains=True)
        else:
            groups = [self._held_out_groups[row[NUMBER]] for row in rows]
        sampled = [row for group in groups for row in group]
        if trains:
            self.training_means.include(self._means_of(sampled))
        return sampled

    def get_eval_dataloader(self, eval_dataset: Dataset | None = None) -> StepLoader:
        if isinstance(eval_dataset, Dataset):
            eval_dataset = NumberedRows(eval_dataset)
        return super().get_eval_dataloader(eval_dataset)

    def before_held_out(self, rows: Sequence[Row]) -> None:
        """Roll out all held-out rows at once. They are scored a few at a time, but sampling is quick only for many."""
        self._held_out_groups = self.roll_out([rows[index] for index in range(len(rows))], trains=False)

    def score_held_out_step(self, model: torch.nn.Module, step: Step) -> WeightedMeans:
        """Return the means of the rows' own metrics if they have some, and else TRL's loss on them."""
        if METRICS in step["rows"][0]:
            return self._means_of(step["rows"])
        return super().score_held_out_step(model, step)

    def _means_of(self, rows: list[Row]) -> WeightedMeans:
        """Return the means of the rows' `METRICS`. Every rank has all the rows, so only the first counts them."""
        means = WeightedMeans()
        if self.rank_state.data_rank == 0:
            for row in rows:
                means.add(row.get(METRICS, {}), {"loss": 1})
        return means


def prompts_and_completions(rows: list[Row]) -> dict[str, Any]:
    """Return a batch in the form of TRL's GRPO and distillation trainers, without padding on the left.

    The prompts are cut where the shortest ends. The rest of a longer one goes among the completions, where `tool_mask`
    marks it as a tool's words, which carry no loss.
    """
    batch = padded_batch(rows)
    has_loss = batch["labels"] != NO_LOSS
    start = int(has_loss.any(0).int().argmax())
    tool_mask = has_loss[:, start:].long()
    return {
        "prompt_ids": batch["input_ids"][:, :start],
        "prompt_mask": batch["attention_mask"][:, :start],
        "completion_ids": batch["input_ids"][:, start:],
        "completion_mask": batch["attention_mask"][:, start:],
        "tool_mask": tool_mask,
        "num_items_in_batch": tool_mask.sum().float(),
    }
