"""Trains the trials, as many as can in one set of processes, since starting one costs more than a trial."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from recipes.config.compose import compose
from recipes.config.recipes import find_recipe
from recipes.core.config import Config
from recipes.core.errors import Interrupted, RunError, TunewrightError
from recipes.core.plugin import Plugin
from recipes.core.run import Run
from recipes.distributed.group import GroupRules
from recipes.distributed.spawn import rank_log, spawn_ranks
from recipes.doctor.trials import Trial
from recipes.pipeline import execute
from recipes.run_folder.folder import read_summary
from recipes.terminal.console import STDERR, STDOUT, diverted

_MODEL = "model"
# Adam would hide a wrongly scaled gradient, and so would clipping. `force` lets a CPU emulate fp16 and FP8.
_SETTINGS = ["train.optim=sgd", "train.learning_rate=0.02", "train.lr_scheduler_type=constant", "train.warmup_steps=0"]
_SETTINGS += ["train.max_grad_norm=0", "train.max_steps=2", "train.save_strategy=no", "dataset.eval_fraction=0"]
_SETTINGS += ["model.chat_template=plain", "force=true"]
_USERS_OWN = re.compile(r"[+~]*(plugins\.|parallel\.\w+_timeout|train\.ddp_)")


def folder_of(trial: Trial, scratch: Path) -> Path:
    return scratch / re.sub(r"\W+", "-", trial.name)


def run_trials(trials: Sequence[Trial], config: Config, scratch: Path) -> Iterator[tuple[Trial, str | None]]:
    """Each trial, with the error that ended it if one did. New processes then go on with the next."""
    rows = max(5, *(trial.placement.world_size + 1 for trial in trials))  # some for each rank, and not equally many
    settings = [*_SETTINGS, f"train.batch_size={rows}", f"dataset.max_rows={2 * rows}"]
    settings += filter(_USERS_OWN.match, config.overrides)
    for (placement, as_group), alike in itertools.groupby(trials, lambda trial: (trial.placement, trial.as_group)):
        rules, waiting = GroupRules.of(config, placement), list(alike)
        while waiting:
            error = None
            try:
                work = functools.partial(_train_all, waiting, settings, scratch)
                spawn_ranks(work, rules, scratch, as_group=as_group)
            except Interrupted:
                raise Interrupted(f"interrupted. The trials' runs and logs are in {scratch}") from None
            except TunewrightError as failure:
                error = str(failure)
            # An error is that of the last trial to have begun, even if rank 0 had finished it.
            begun = sum(_mark_of(trial, scratch).exists() for trial in waiting) or 1
            (*earlier, last), waiting = waiting[:begun], waiting[begun:]
            yield from ((trial, None) for trial in earlier)
            yield last, error and ((read_summary(folder_of(last, scratch)) or {}).get("error") or error)


def _mark_of(trial: Trial, scratch: Path) -> Path:
    return folder_of(trial, scratch).with_suffix(".begun")


def _train_all(trials: Sequence[Trial], settings: list[str], scratch: Path) -> None:
    """In each rank."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(scratch / "cache"))
    environment = dict(os.environ)
    import torch

    torch.set_num_threads(1)  # more would only wait for each other
    with diverted(rank_log(scratch, int(os.environ.get("RANK", 0))), STDOUT, STDERR, speaks=False):
        if not (scratch / _MODEL).exists():  # the first trial has one rank
            _write_model(scratch / _MODEL)
        for trial in trials:
            _mark_of(trial, scratch).touch()
            where = [f"model.name={scratch / _MODEL}", f"output_dir={folder_of(trial, scratch)}"]
            config = compose(trial.recipe, [*where, *settings, *trial.overrides])
            plugins = [_LowLossScale(), *[ShortOfMemory()] * trial.is_short_of_memory]
            execute(find_recipe(trial.recipe), config, plugins=plugins, keep_process_clean=trial.as_group)
            os.environ.clear()  # of the trainer's settings
            os.environ.update(environment)


class _LowLossScale(Plugin):
    """fp16 usually finds its scale by skipping steps, and a trial has only two."""

    def attach(self, trainer: Any, run: Run) -> None:
        import torch

        if trainer.accelerator.scaler:
            trainer.accelerator.scaler = torch.amp.GradScaler(trainer.args.device.type, init_scale=1024)


class ShortOfMemory(Plugin):
    """Has all layers but the last checkpointed, with their inputs in host memory on a GPU."""

    def attach(self, trainer: Any, run: Run) -> None:
        from transformers import TrainerCallback

        calls: list[bool] = []  # of the first layer's attention and the last one's: whether it was the first's
        first, *_, last = (module for name, module in trainer.model.named_modules() if name.endswith(".self_attn"))

        class Watching(TrainerCallback):
            def on_train_begin(self, *_: Any, **__: Any) -> None:
                while any(save() for save in trainer.when_short_of_memory):
                    pass
                for attention in (first, last):
                    attention.register_forward_pre_hook(lambda module, _: calls.append(module is first))

            def on_train_end(self, *_: Any, **__: Any) -> None:
                if calls.count(True) != 2 * calls.count(False):
                    raise RunError("activation checkpointing did not begin when memory was short")

        trainer.add_callback(Watching())


def _write_model(folder: Path) -> None:
    """With grouped heads and a sliding window, and a token for each byte."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import MistralConfig, MistralForCausalLM, PreTrainedTokenizerFast

    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    shape = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"num_hidden_layers": 3, "sliding_window": 48, "max_position_embeddings": 1024, "vocab_size": 272}
    torch.manual_seed(0)
    model = MistralForCausalLM(MistralConfig(initializer_range=0.05, bos_token_id=0, eos_token_id=1, **shape))
    model.bfloat16().float().save_pretrained(folder)  # so that NF4 rounds the same weights in every precision
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
