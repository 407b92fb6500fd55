"""The tables that `recipes.config.trl_file` uses to translate the keys of TRL's YAML files."""

from __future__ import annotations

from recipes.config.redirects import by_name

# Keys whose value carries over unchanged, each with our name for it.
RENAMED = {
    "model_name_or_path": "model.name",
    "model_revision": "model.revision",
    "trust_remote_code": "model.trust_remote_code",
    "chat_template": "model.chat_template",
    "chat_template_path": "model.chat_template",
    "max_length": "dataset.max_length",
    "max_seq_length": "dataset.max_length",
    "max_prompt_length": "dataset.max_prompt_length",
    "warmup_ratio": "train.warmup_steps",
    "evaluation_strategy": "train.eval_strategy",
    "gradient_checkpointing": "train.activation_checkpointing",
    "hub_model_revision": "train.hub_revision",
    "num_processes": "devices",
    "system_prompt": "dataset.system_prompt",
    "dataset_prompt_column": "dataset.columns.prompt",
}
ADAPTER_KEYS = {
    "lora_r": "adapter.r",
    "lora_alpha": "adapter.alpha",
    "lora_dropout": "adapter.dropout",
    "lora_target_modules": "adapter.target_modules",
    "lora_target_parameters": "adapter.target_parameters",
    "lora_modules_to_save": "adapter.modules_to_save",
    "use_rslora": "adapter.use_rslora",
}
# Keys that are ignored, each with the reason.
NOT_NEEDED = by_name(
    {
        "the fast path chooses its kernels": "attn_implementation use_flash_attention_2 use_liger_kernel padding_free "
        "gradient_checkpointing_kwargs bnb_4bit_quant_storage",
        "micro-batches are planned by memory": "per_device_eval_batch_size auto_find_batch_size",
        "rows are prepared once, on the cores that there are": "dataset_num_proc preprocessing_num_workers",
        "a run continues from its own checkpoints, and is never overwritten": "overwrite_output_dir",
        "rows that are held out are always scored": "do_eval",
        "a reply ends on the token that the chat template writes": "eos_token",
        "padding is masked by position": "pad_token",
    }
)
# Keys that we have no setting for. Only the value given here is accepted, since it is what we always do.
FIXED_VALUES = {
    "do_train": True,
    "average_tokens_across_devices": True,
    "lora_task_type": "CAUSAL_LM",
    "bnb_4bit_quant_type": "nf4",
    "truncation_mode": "keep_start",
    "dataset_text_field": "text",
    "resume_from_checkpoint": False,
    "dataloader_drop_last": False,
    "dataset_streaming": False,
    "streaming": False,
}
# Each becomes the environment variable of the same name in capitals.
TRACKER_KEYS = ("wandb_entity", "wandb_project", "wandb_run_group")
PRECISION_OF_DTYPE = {"bfloat16": "bf16", "float16": "fp16"}

TRL_ADAPTER_DEFAULTS = {"lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05}
TRL_BATCH_DEFAULTS = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
# Our defaults differ from TRL's in these.
KEYS_WITH_OTHER_DEFAULTS = (
    "learning_rate",
    "num_train_epochs",
    "lr_scheduler_type",
    "warmup_steps",
    "max_length",
    "mask_truncated_completions",
    "max_completion_length",
)
# What TRL does where it has no setting, in our keys.
TRL_BEHAVIOUR = {
    "final_weights": "last",
    "model.train_end_token": False,
    "dataset.long_replies": "cut",
    "dataset.eval_overlap": "keep",
    "dataset.min_eval_rows": 0,
    "dataset.stratify": False,
}
