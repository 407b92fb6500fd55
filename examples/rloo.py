"""RLOO: tune on sampled replies, each judged against the others to its prompt. It does not come with Tunewright.

tunewright rloo.py dataset=gsm8k 'rewards=[final_number]' parallel=ddp
tunewright evaluate run=runs/YOUR_RUN recipe=rloo.py
"""

from tunewright import NO_LOSS, PROMPTS, DefaultRules, MemoryNeeds, Recipe, run_as_command, sampling_problems


def build_trainer(run):
    # Imported here, so that --help and mistakes are answered without loading torch.
    from trl import RLOOTrainer

    from tunewright import Rewarder, SamplingTrainer, adapted_model, load_reference, trainer_arguments

    args = trainer_arguments(run)
    model = adapted_model(run)
    reference = load_reference(run) if args.beta else None
    rewarder = Rewarder(run, args)

    class StepRLOOTrainer(SamplingTrainer, RLOOTrainer):
        may_have_no_gradient = True  # when all replies to each prompt get the same reward

        def roll_out(self, rows, *, trains):
            """Sample and reward a group of replies to each row, and return them with their advantages."""
            samples = self.sample(rows, args.num_generations, trains=trains)
            groups = rewarder.reward(samples, self.state)
            rewards = groups.totals
            if not trains:  # held-out replies are only rewarded
                return groups.rows(rewards)

            replies = groups.sequences
            log_probs = summed(self.scorer.score(replies)).view_as(rewards)
            if args.beta:
                of_reference = summed(self.reference.score(self.scorer, replies)).view_as(rewards)
                rewards = rewards - args.beta * (log_probs - of_reference)
            return groups.rows(leave_one_out(rewards), log_prob=log_probs)

    return StepRLOOTrainer(
        run, model, args=args, reference=reference, data_collator=collate, reward_funcs=rewarder.functions
    )


def summed(scores):
    """Return the log-probability of each whole reply."""
    import torch

    return torch.stack([score.log_probs.sum() for score in scores])


def leave_one_out(rewards):
    """Return each reply's reward minus the mean of the other replies' to its prompt. NaN is a missing reward."""
    others = (~rewards.isnan()).sum(1, keepdim=True) - 1
    baselines = (rewards.nansum(1, keepdim=True) - rewards) / others
    return (rewards - baselines).nan_to_num()


def collate(rows):
    """Return the batch that `RLOOTrainer` takes: prompts padded on the left, and replies on the right."""
    import torch
    from trl.trainer.utils import pad

    prompts, replies = [], []
    for row in rows:
        prompt_length = row["labels"].count(NO_LOSS)
        prompts.append(torch.tensor(row["input_ids"][:prompt_length]))
        replies.append(torch.tensor(row["input_ids"][prompt_length:]))
    return {
        "prompt_ids": pad(prompts, padding_side="left"),
        "prompt_mask": pad([torch.ones_like(prompt) for prompt in prompts], padding_side="left"),
        "completion_ids": pad(replies),
        "completion_mask": pad([torch.ones_like(reply) for reply in replies]),
        # Rows that have not been through `roll_out` come here too, and have neither.
        "old_logps": torch.tensor([row.get("log_prob", 0.0) for row in rows]),
        "advantages": torch.tensor([row.get("advantage", 0.0) for row in rows]),
    }


def check(config):
    if not config.rewards:
        yield "name the rewards, as in 'rewards=[final_number]'."
    for name in ("mask_truncated_completions", "normalize_advantages", "reward_clip_range"):
        if config.trainer_settings.get(name):
            yield f"this recipe does not apply train.{name}. Leave it out."
    yield from sampling_problems(config)


def arguments(config):
    """TRL's batches count replies, and Tunewright's count prompts."""
    copies = config.trainer_settings["num_generations"]
    return {"per_device_train_batch_size": config.train.batch_size * copies, "per_device_eval_batch_size": copies}


def memory(config, plan):
    settings = config.trainer_settings
    return MemoryNeeds(
        reference=bool(settings["beta"]),
        samples=settings["num_generations"],
        sampled_tokens=settings["max_completion_length"],
    )


RECIPE = Recipe(
    "rloo",
    rows=PROMPTS,
    config_class="RLOOConfig",
    build_trainer=build_trainer,
    defaults={"train": {"num_generations": 4, "max_completion_length": 256, "beta": 0.05}},
    default_rules=DefaultRules(learning_rate=1e-4, batch_size=8),
    own_keys=("rewards", "train.max_completion_length"),
    averages_over="rows",
    check=check,
    arguments=arguments,
    memory=memory,
    for_sample=("rewards=[length:16]", "train.max_completion_length=48"),
)

if __name__ == "__main__":
    run_as_command(RECIPE)
