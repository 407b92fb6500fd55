"""The keys of Axolotl and LLaMA-Factory, with what does their job here."""

from __future__ import annotations

_BATCH = "train.batch_size, which is the rows of a whole step: rows a device x accumulation x devices"

_INSTEAD = {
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
    _BATCH: "micro_batch_size batch_size",
}
PEER_KEYS = {name: instead for instead, names in _INSTEAD.items() for name in names.split()}
