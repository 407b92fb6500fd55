"""Key names that people bring from other tools, each with what to use here instead."""

from __future__ import annotations

from collections.abc import Mapping


def by_name(groups: Mapping[str, str]) -> dict[str, str]:
    """Turn a table of `advice: "name name ..."` into a table of `name: advice`."""
    advice_by_name = {}
    for advice, names in groups.items():
        for name in names.split():
            advice_by_name[name] = advice
    return advice_by_name


_USE_BATCH_SIZE = (
    "train.batch_size, the rows per step over all ranks (train.micro_batch_size limits the rows computed at once)"
)
_USE_HF_TOKEN = "the HF_TOKEN environment variable or `hf auth login`, which keep the token out of files and logs"

# Settings of TRL, PEFT and transformers that one of our keys replaces, and names from older versions and other tools.
# None of these is passed on to a library.
_REPLACED_NAMES = {
    _USE_BATCH_SIZE: "per_device_train_batch_size per_gpu_train_batch_size train_batch_size "
    "gradient_accumulation_steps average_tokens_across_devices dataloader_drop_last",
    "train.micro_batch_size": "per_device_eval_batch_size eval_batch_size auto_find_batch_size "
    "precompute_ref_batch_size",
    "dataset.max_length": "max_length max_seq_length max_seq_len max_completion_length cutoff_len "
    "sequence_len block_size truncation_mode",
    "dataset.train_on": "completion_only_loss assistant_only_loss train_on_inputs",
    "dataset.columns, as in dataset.columns.text=COLUMN": "dataset_text_field",
    "dataset.path": "dataset_name train_file data_files data_path dataset_kwargs dataset_num_proc",
    "dataset.eval_fraction": "test_size val_size val_set_size do_eval eval_on_start eval_packing",
    "model.name": "model_name model_name_or_path model_id base_model base_model_name_or_path",
    "model.chat_template": "chat_template_path eos_token pad_token",
    "model.trust_remote_code": "trust_remote_code",
    "model.revision": "revision",
    "the model.* keys, or a plugin's model_arguments": "model_init_kwargs",
    "precision=": "bf16 fp16 bf16_full_eval fp16_full_eval torch_dtype dtype mixed_precision",
    "quantization=": "load_in_4bit load_in_8bit quantization_config",
    "parallel= and devices=": "device_map fsdp fsdp_config deepspeed parallelism_config accelerator_config "
    "use_cpu no_cuda local_rank",
    "speed=": "padding_free",
    "adapter=": "use_peft use_dora peft_type task_type",
    "adapter.r": "lora_r lora_rank",
    "adapter.alpha": "lora_alpha",
    "adapter.dropout": "lora_dropout",
    "adapter.target_modules": "lora_target_modules",
    "output_dir=": "output_dir logging_dir",
    "fresh=true to start another run": "overwrite_output_dir",
    "the same command again, or resume=DIR": "resume_from_checkpoint",
    "train.eval_strategy": "evaluation_strategy",
    "train.warmup_steps, which takes a share such as 0.03 too": "warmup_ratio",
    "train.activation_checkpointing": "gradient_checkpointing",
    "train.activation_checkpointing_kwargs": "gradient_checkpointing_kwargs",
    "train.learning_rate": "lr",
    "train.num_train_epochs": "epochs num_epochs",
    "train.seed, by which rows are shuffled": "shuffle_dataset",
    "num_tokens in metrics.jsonl": "include_num_input_tokens_seen",
    _USE_HF_TOKEN: "hub_token token hf_token use_auth_token",
}
REPLACED_KEYS = by_name(_REPLACED_NAMES)

# The keys of Axolotl and LLaMA-Factory.
_PEER_NAMES = {
    "dataset.max_rows": "max_samples max_train_samples num_samples",
    "adapter=, which is lora, dora or none": "finetuning_type peft_use_dora",
    "the recipe's own command, such as `tunewright dpo`": "stage rl",
    "model.chat_template": "template chat_template_jinja",
    "dataset.path, with the file's whole path": "dataset_dir",
    "dataset.eval_path": "eval_dataset test_datasets",
    "dataset.image_root": "media_dir image_folder image_dir",
    "dataset.max_pixels": "image_max_pixels",
    "dataset.system_prompt": "default_system default_system_message",
    "dataset.train_on": "train_on_prompt mask_history roles_to_train",
    "train.packing": "sample_packing neat_packing",
    "train.beta": "pref_beta rl_beta dpo_beta",
    "train.loss_type": "pref_loss",
    "train.lr_scheduler_type": "lr_scheduler",
    "train.optim": "optimizer",
    "train.max_steps": "num_train_steps max_train_steps total_steps",
    "train.warmup_steps, which counts steps, or below 1 a share of all steps": "warmup_epochs",
    "train.save_strategy=epoch for one in each epoch, or checkpoint_minutes= to save by the clock": "saves_per_epoch",
    "train.eval_strategy=epoch for one in each epoch, or curve_points=N for N in the whole run": "evals_per_epoch",
    "quantization=nf4 for 4 bits, or quantization=int8": "quantization_bit quantization_method",
    "adapter.target_modules=all-linear, which is the default": "lora_target_linear",
    "adapter.target_modules, which is all-linear or a list such as [q_proj,v_proj]": "lora_target",
    "adapter.modules_to_save": "additional_target",
    "model.name, which takes an adapter's folder too": "adapter_name_or_path lora_model_dir",
    "model.add_tokens": "add_tokens add_special_tokens tokens",
    "train.batch_size, which is the rows of a whole step: rows a device x accumulation x devices": (
        "micro_batch_size batch_size"
    ),
}
PEER_KEYS = by_name(_PEER_NAMES)
