"""Run folders that have all which `runs` asks of a run that is not damaged."""

import json

import yaml

from tests.support import folders

RECORD = {
    "defaults_version": 1,
    "fingerprint": "run",
    "result": {"model": "weights"},
    "auto_settings": {},
    "started_in": ".",
    "data_fingerprint": "rows",
    "base_model": "model",
    "base_revision": None,
    "base_digest": "weights",
    "added_token_ids": [],
    "template_options": {},
    "template_digest": None,
    "classes": [],
    "system_prompt": None,
    "prompt_pieces": [],
}
SECTIONS = {
    "dataset": {"path": "rows.jsonl"},
    "quantization": {"name": "none"},
    "adapter": {"name": "lora"},
    "parallel": {"name": "single"},
    "precision": "fp32",
    "plugins": {"device": {"_target_": "plugins.device.DevicePlugin"}},
}


def write_run(*arguments, verdict=None, **named):
    """Write a finished run with its whole record and its weights. `verdict` has fields for its verdict."""
    folder = folders.write_run(*arguments, **named)
    config = SECTIONS | yaml.safe_load((folder / "config.yaml").read_text())
    config["run"] = RECORD | config["run"]
    config["plugins"] = SECTIONS["plugins"] | config["plugins"]
    (folder / "config.yaml").write_text(yaml.safe_dump(config))

    summary = json.loads((folder / "summary.json").read_text()) | {"format_version": 1}
    if verdict:
        summary["verdict"] = {
            "kind": "learnt",
            "text": "The verdict.",
            "next": "",
            "notes": [],
            "failed": False,
        } | verdict
    (folder / "summary.json").write_text(json.dumps(summary))

    (folder / "model").mkdir()
    (folder / "model" / "adapter_model.safetensors").write_bytes(b"weights")
    return folder
