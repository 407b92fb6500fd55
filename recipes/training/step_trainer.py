"""The adapter between one of TRL's trainers and the parts that make its steps exact.

Stock batching repeats rows to fill the last batch and averages the means of unequal batches. Here one loader item is
one optimizer step of `train.batch_size` rows, however they are spread over ranks and micro-batches. TRL keeps the loop
and computes each micro-batch's loss. The methods that the loop calls hand their work to these parts:

    StepCollator      deals a step's rows into this rank's micro-batches
    StepRunner        runs them, and weights each loss by its share of the step
    HeldOutScorer     scores the held-out rows, each once
    MemoryRecovery    does a step again with less if memory runs out
    NanGuard          keeps a step that is not finite from the weights
    Checkpointer      writes checkpoints that are whole or absent
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from datasets import Dataset
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainerCallback

from recipes.compat.datasets import unchangeable
from recipes.compat.ddp import average_gradients
from recipes.compat.trainer import Batch, HookedTrainer
from recipes.config.trl_settings import explaining_refusals
from recipes.core.errors import RunError
from recipes.core.layout import Lockstep, Shards
from recipes.core.rows import Row
from recipes.core.run import FastPathInUse, MicroBatchLimit, Run
from recipes.core.trainer import RankState, RowMetric
from recipes.planning.curve import scoring_order
from recipes.planning.micro_batches import StepOrder
from recipes.training import sharded
from recipes.training.checkpoints import Checkpointer
from recipes.training.drift import Retention
from recipes.training.dry_run import dry_run
from recipes.training.held_out import HeldOutListener, HeldOutScorer, LogitMetrics
from recipes.training.images import WithImages
from recipes.training.metrics import added_by_callbacks, check_metric_for_best_model
from recipes.training.model_files import write_model
from recipes.training.nan_guard import NanGuard
from recipes.training.out_of_memory import MemoryRecovery, StepDoesNotFit, where_it_continues
from recipes.training.progress import Throughput
from recipes.training.reference import Reference
from recipes.training.scoring import Scorer
from recipes.training.step_runner import StepRunner
from recipes.training.steps import MicroBatch, Step, StepCollator, StepLoader
from recipes.training.weighted_means import WeightedMeans

T = TypeVar("T")


class StepTrainer(HookedTrainer):
    """Goes before one of TRL's trainers among a class's bases. `PluginTrainer` says what plugins use of it."""

    may_have_no_gradient = False  # whether all gradients may be zero in a step that is sound

    def __init__(self, run: Run, model: torch.nn.Module, **arguments: Any) -> None:
        """Make the trainer for a run. `arguments` go to TRL's trainer, which gets the run's rows and tokenizer too."""
        self.run = run
        self.averages_over = run.recipe.averages_over
        self.is_continued = False
        # On a CPU the system ends a process that runs out of memory, so a dry run would protect nothing.
        self.has_dry_run = run.plan.placement.kind != "cpu"

        self.row_metrics: dict[str, RowMetric] = {}
        self.loss_terms: dict[str, RowMetric] = {}
        self.when_ready: list[Callable[[], object]] = []
        self.when_short_of_memory: list[Callable[[], bool]] = []
        self.when_held_out_is_scored: list[HeldOutListener] = []
        self.micro_batch_limit = dataclasses.replace(run.plan.micro_batch_limit)
        self.shards: Shards | None = None
        self.lockstep: Lockstep | None = None
        self.fast_path: FastPathInUse | None = None

        self.throughput = Throughput()
        callbacks = [self.throughput, _OnTrainBegin(self._begin), *arguments.pop("callbacks", ())]
        with explaining_refusals():
            data = run.data
            super().__init__(
                model, data.train, data.held_out, processing_class=data.tokenizer, callbacks=callbacks, **arguments
            )
        if run.data.vision:
            self.data_collator: Any = WithImages(self.data_collator, run.data.vision)

        self.step_runner = StepRunner(self.backward_pass, self.backward_pass_of, self.take_metrics)
        self.recovery = MemoryRecovery(self.when_short_of_memory, is_checkpointing=self.args.activation_checkpointing)
        self.nan_guard = NanGuard(run)
        self.checkpointer = Checkpointer(run, writes=self.args.should_save)
        self.training_means = WeightedMeans()  # of the steps since the last log entry
        self._held_out_scorer: HeldOutScorer | None = None  # during an evaluation
        self._scores_plugins_metrics = True

    # What a method's trainer may override. All ranks call each of these together.

    def complete_rows(self, rows: list[Row], *, trains: bool) -> list[Row]:
        """Return a step's rows with whatever the loss needs of the whole step, such as samples or a shared term."""
        return rows

    def heaviest(self, rows: list[Row]) -> list[Row]:
        """Return the largest rows that `complete_rows` could make of these, for the dry run."""
        return rows

    def derived(self, means: dict[str, float]) -> dict[str, float]:
        """Return further metrics that follow from the means of a whole step or evaluation."""
        return {}

    def before_first_step(self) -> None:
        """Do any work that needs a model which can run and is known to fit. A continued run calls this too."""

    def before_micro_batches(self, micro_batches: list[MicroBatch]) -> None:
        """Prepare this rank's micro-batches of a step. If lack of memory has them dealt anew, this is called again."""

    def before_held_out(self, rows: Sequence[Row]) -> None:
        """Look at all the rows of an evaluation, before any is scored."""

    def score_held_out_step(self, model: torch.nn.Module, step: Step) -> WeightedMeans:
        """Return the loss and the metrics of this rank's part of one step of held-out rows."""
        assert self._held_out_scorer
        self.before_micro_batches(step["micro_batches"])
        return self._held_out_scorer.score_step(self.rank_state, model, step)

    def try_micro_batch(self, batch: Batch, rows: list[Row]) -> None:
        """Go forward and back through one micro-batch with a loss that counts for nothing, for the dry run."""
        self.step_runner.try_micro_batch(self.rank_state, batch, rows, self.loss_terms, self.averages_over)

    # What methods and plugins may use.

    @property
    def rank_state(self) -> RankState:
        """A snapshot of what this rank holds now."""
        running_model = self.model_wrapped if self.is_deepspeed_enabled else self.model
        return RankState(
            run=self.run,
            device=self.args.device,
            model=self.model,
            running_model=running_model,
            index=self.args.process_index,
            step=self.state.global_step,
            writes=self.args.should_save,
            optimizer=self.optimizer,
            autocast=self.accelerator.autocast,
            shards=self.shards,
            lockstep=self.lockstep,
        )

    @property
    def scorer(self) -> Scorer:
        """A `Scorer` of the model in training, whose `score(sequences)` returns their log-probabilities."""
        return Scorer.on_rank(self.rank_state, self.micro_batch_limit)

    @functools.cached_property
    def reference(self) -> Reference:
        """The model as it was before the first step. `reference.score(scorer, sequences)` returns its scores."""
        return Reference.of(self.run, self.model, self.frozen_copy)

    @property
    def frozen_copy(self) -> torch.nn.Module | None:
        """The second model that serves as the reference, if TRL's trainer keeps one."""
        return getattr(self, "ref_model", None)

    @property
    def loss_needs_logits(self) -> bool:
        """Whether a training step builds the logits of the whole vocabulary, which TRL's fused head would spare."""
        if self.label_smoother or self.compute_loss_func or self.loss_terms:
            return True
        return self.run.recipe.memory(self.run.config, self.run.plan).logits

    def step_collator(self, limit: MicroBatchLimit | None = None) -> StepCollator:
        """Return the function that deals a step's rows into this rank's micro-batches, by default of the usual size."""
        return StepCollator(
            collate=self.data_collator,
            kind=self.run.recipe.rows,
            averages_over=self.averages_over,
            rank=self.rank_state.data_rank,
            world_size=self.run.plan.data_ranks,
            limit=limit or self.micro_batch_limit,
        )

    # Training.

    def train_from(self, checkpoint: Path | None) -> None:
        """Train to the end from a checkpoint, or from the start after scoring the held-out rows once."""
        self.is_continued = checkpoint is not None
        self.args.eval_on_start = self.run.data.held_out is not None and checkpoint is None
        if checkpoint is None:
            self.train()
        else:
            self.train(resume_from_checkpoint=str(checkpoint))

    def retain(self, retention: Retention) -> None:
        """Have each step from now on learn some general chats too, for `train.retain`."""
        self.step_runner.retention = retention

    def get_train_dataloader(self) -> StepLoader:
        """Return a loader with one item for each optimizer step of an epoch."""
        order = StepOrder.of_training(self.run.config, len(self.train_dataset))
        return self._loader(self.train_dataset, order)

    def get_resumed_dataloader(self, dataloader: StepLoader, num_batches: int) -> StepLoader:
        """Return a loader that skips the steps of this epoch that were taken before the checkpoint."""
        order = dataclasses.replace(dataloader.batch_sampler, skipped_steps=num_batches)
        return self._loader(dataloader.dataset, order)

    def training_step(self, model: torch.nn.Module, inputs: Step, num_items_in_batch: None = None) -> torch.Tensor:
        """Compute the gradients of one whole optimizer step, and return this rank's part of its loss."""

        def run_micro_batches(step: Step) -> Any:
            self.before_micro_batches(step["micro_batches"])
            return self.step_runner.run(self.rank_state, model, step, self.loss_terms, self.averages_over)

        step = self._completed(inputs, trains=True)
        self.throughput.step_tokens = step["tokens"]
        results = self._until_it_fits(run_micro_batches, step, trains=True)
        if isinstance(model, DistributedDataParallel):
            average_gradients(model)

        for result in results:
            self.training_means.add(result.metrics, result.micro_batch.weights)
        self.nan_guard.note(results)
        return torch.stack([result.loss for result in results]).sum()

    def check_gradients(self, norm: Any) -> None:
        """Skip the coming optimizer step, or stop the run, if the loss or the gradients are not finite."""
        self.nan_guard.check(self.model, self.state.global_step + 1, norm, may_be_zero=self.may_have_no_gradient)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log as usual, and add the exact means of the metrics to an entry that has the training loss."""
        if "loss" in logs:
            means = self.training_means.settle()
            logs.update(means | self.derived(means), num_tokens=self.throughput.total_tokens)
        super().log(logs, start_time)

    # Held-out rows.

    def get_eval_dataloader(self, eval_dataset: Dataset | None = None) -> StepLoader:
        """Return a loader of the held-out rows, or of these, in micro-batches that the plugins' metrics can take."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        order = scoring_order(len(dataset), self.run.config.train.batch_size)
        return self._loader(dataset, order, self._logit_metrics().limit_within(self.micro_batch_limit))

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """Evaluate as usual, and also log the numbers that callbacks add to the metrics in `on_evaluate`."""
        if isinstance(eval_dataset, Dataset):
            eval_dataset = unchangeable(eval_dataset)
        entries_before = len(self.state.log_history)
        metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

        added = added_by_callbacks(metrics, self.state.log_history[entries_before:], f"{metric_key_prefix}_")
        if added:
            metrics |= added
            self.log(added)
        if metric_key_prefix == "eval":
            check_metric_for_best_model(self.args.metric_for_best_model, metrics)
        return metrics

    def score_held_out(self) -> dict[str, float]:
        """Return TRL's own held-out metrics, without those that plugins add, which may cost any time."""
        self._scores_plugins_metrics = False
        try:
            return self.evaluation_loop(self.get_eval_dataloader(), "Curve", prediction_loss_only=True).metrics
        finally:
            self._scores_plugins_metrics = True

    def evaluation_loop(
        self, loader: StepLoader, *arguments: Any, metric_key_prefix: str = "eval", **options: Any
    ) -> Any:
        """Run the trainer's loop over held-out rows, and put our exact means among the metrics that it returns."""
        self.before_held_out(loader.dataset)
        scorer = HeldOutScorer(self.forward_pass, self.take_metrics, self._logit_metrics())
        self._held_out_scorer = scorer
        output = super().evaluation_loop(loader, *arguments, metric_key_prefix=metric_key_prefix, **options)
        self._held_out_scorer = None

        means = scorer.means()
        metrics = means | self.derived(means)
        if loader.dataset is self.eval_dataset:
            groups = scorer.groups(self.run.plan.context)
            for listener in self.when_held_out_is_scored:
                listener(self.state.global_step, groups)
        metrics |= scorer.computed_metrics()

        prefix = f"{metric_key_prefix}_"
        for name, value in metrics.items():
            output.metrics[prefix + name.removeprefix(prefix)] = value
        return output

    def prediction_step(self, model: torch.nn.Module, inputs: Step, *_: Any, **__: Any) -> tuple[None, None, None]:
        """Score one step of held-out rows. The loop gets no loss, since its mean would overweight a short step."""
        assert self._held_out_scorer
        step = self._completed(inputs, trains=False)
        means = self._until_it_fits(functools.partial(self.score_held_out_step, model), step, trains=False)
        self._held_out_scorer.add_step(means)
        return None, None, None

    # Weights and checkpoints. Under FSDP a checkpoint has the files that it has on one device. DeepSpeed adds its own.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the model and its tokenizer. The loop sets `_internal_call` for a checkpoint."""
        write_model(self.rank_state, Path(output_dir or self.args.output_dir), is_checkpoint=_internal_call)

    def create_model_card(self, *arguments: Any, **options: Any) -> None:
        """Write nothing. TRL would write a card at every checkpoint, and a run's own comes at its end."""

    def save_checkpoint(self) -> None:
        """Write this step's checkpoint, and remove old ones only once it is safe."""
        self.checkpointer.save(
            self.state.global_step,
            self.write_checkpoint_in,
            limit=self.args.save_total_limit,
            best_step=self.state.best_global_step,
        )
        self._locate_best_checkpoint()

    def save_between_steps(self) -> None:
        """Write a checkpoint of the last whole step, unless it has one."""
        if not self.checkpointer.is_saved(self.state.global_step):
            self.log_and_save()

    def load_weights(self, checkpoint: str) -> None:
        """Load a checkpoint's weights, and what the method keeps beside them."""
        self.checkpointer.load_extras(Path(checkpoint))
        if self._own_shards:
            sharded.load_weights(self.model, self._own_shards, Path(checkpoint))
        else:
            super().load_weights(checkpoint)

    def load_best_weights(self) -> None:
        """Load the best checkpoint's weights, or raise `RunError` if that checkpoint is damaged."""
        best = Path(self.state.best_model_checkpoint)
        self.checkpointer.check_whole(best)
        if self._own_shards:
            sharded.load_weights(self.model, self._own_shards, best)
        else:
            super().load_best_weights()

    def save_optimizer(self, checkpoint: str) -> None:
        if self._own_shards:
            sharded.save_optimizer(
                self.optimizer, self.lr_scheduler, self._own_shards, Path(checkpoint), writes=self.args.should_save
            )
        else:
            super().save_optimizer(checkpoint)

    def load_optimizer(self, checkpoint: str) -> None:
        if self._own_shards:
            sharded.load_optimizer(self.optimizer, self.lr_scheduler, self._own_shards, Path(checkpoint))
        else:
            super().load_optimizer(checkpoint)

    @property
    def _own_shards(self) -> Shards | None:
        """The shards through which we save and load, or None if the model has none or DeepSpeed sees to them."""
        if self.is_deepspeed_enabled:
            return None
        return self.shards

    def _locate_best_checkpoint(self) -> None:
        """Point the trainer's state at the best checkpoint. The path that it has is of where that was written."""
        self.state.best_model_checkpoint = self.checkpointer.path_of_best(
            self.state.best_global_step, is_needed=self.args.load_best_model_at_end
        )

    def _begin(self) -> None:
        """Let the plugins get ready, and then try the heaviest micro-batch. The model can run by now."""
        for call in self.when_ready:
            call()
        self.state.compute_steps(self.args, self.state.max_steps)  # a checkpoint brings the intervals that it had
        self._locate_best_checkpoint()
        if self.has_dry_run:
            rows = self.heaviest([self.train_dataset[index] for index in self.run.plan.heaviest_rows])
            dry_run(self.rank_state, self.recovery, self.step_collator(), rows, self.try_micro_batch)
        self.before_first_step()

    def _completed(self, step: Step, *, trains: bool) -> Step:
        """Return the step with the rows that `complete_rows` makes of its own, dealt anew if they are others."""
        rows = self.complete_rows(step["rows"], trains=trains)
        if rows is step["rows"]:
            return step
        return self.step_collator(step["limit"])(rows)

    def _until_it_fits(self, work: Callable[[Step], T], step: Step, *, trains: bool) -> T:
        """Return `work(step)`, tried with ever less memory. If nothing fits, save the run and raise `RunError`."""
        try:
            return self.recovery.until_it_fits(self.rank_state, self.step_collator(), step, work, trains=trains)
        except StepDoesNotFit as error:
            message = str(error)
        may_save = self.args.save_strategy != "no" and not self.nan_guard.weights_may_be_bad
        if self.state.global_step and may_save:
            self.save_between_steps()
        raise RunError(message + where_it_continues(self.run))

    def _logit_metrics(self) -> LogitMetrics:
        """Return the held-out metrics that plugins have added, or none while `score_held_out` leaves them out."""
        if not self._scores_plugins_metrics:
            return LogitMetrics()
        return LogitMetrics(self.row_metrics, self.compute_metrics, self.preprocess_logits_for_metrics)

    def _loader(self, dataset: Dataset, order: StepOrder, limit: MicroBatchLimit | None = None) -> StepLoader:
        """Return a loader that takes each step's rows in this order, and deals them into micro-batches."""
        return StepLoader(
            dataset,
            order,
            self.step_collator(limit),
            reads_ahead=bool(self.run.data.vision),
            num_workers=self.args.dataloader_num_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            pin_memory=False,  # it would visit every token of the step's rows; `to_device` pins the tensors
        )


class _OnTrainBegin(TrainerCallback):
    """Calls a function when training begins."""

    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._call()
