"""Run folders written by hand, for what reads them."""

import json
import math
from pathlib import Path

import yaml

_RECORD = {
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
_SECTIONS = {
    "dataset": {"path": "rows.jsonl"},
    "quantization": {"name": "none"},
    "adapter": {"name": "lora"},
    "parallel": {"name": "single"},
    "precision": "fp32",
    "plugins": {"device": {"_target_": "plugins.device.DevicePlugin"}},
}


def logged(steps, recipe="sft"):
    """A falling loss with a ripple, and every figure that the recipe logs."""
    for step in range(1, steps + 1):
        loss = 1 + math.exp(-4 * step / steps) + 0.1 * math.sin(step * step)
        entry = {"step": step, "loss": loss, "grad_norm": loss / 2, "learning_rate": 2e-4 * (1 - step / steps)}
        entry |= {"entropy": loss, "mean_token_accuracy": 1 - loss / 3, "num_tokens": 100 * step, "epoch": step / steps}
        if recipe == "dpo":
            entry |= {"rewards/chosen": 2 - loss, "rewards/rejected": loss - 2, "rewards/margins": 4 - 2 * loss}
            entry |= {"rewards/accuracies": 1.5 - loss / 2, "logps/chosen": -loss, "logps/rejected": -2 * loss}
            entry |= {"logits/chosen": loss / 7, "logits/rejected": loss / 9}
        yield entry


def write_run(
    folder, recipe="sft", *, scores=None, metrics=None, settings=None, swept=None, rows="a", text="hello", verdict=None
):
    """A finished run. `rows` stands for its held-out rows, and `text` is in every place that takes a user's words.

    `verdict` has fields for its verdict.
    """
    folder, scores = Path(folder), {"loss": 1.25} if scores is None else scores
    (folder / "logs").mkdir(parents=True)
    entries = [{"step": 0, "eval_loss": 2.5}, *logged(60, recipe)] if metrics is None else list(metrics)
    entries[-1] = entries[-1] | ({"eval_loss": scores["loss"]} if scores else {})
    run = {"format_version": 1, "recipe": recipe, "steps": entries[-1]["step"], "swept": swept or {}}
    config = {"run": run, "model": {"name": text}, "train": {"seed": 42, "learning_rate": 2e-4}} | (settings or {})
    config = _SECTIONS | config
    config["run"] = _RECORD | config["run"]
    config["plugins"] = _SECTIONS["plugins"] | config["plugins"]
    counts = {"format": "chat", "rows_read": 20, "train_rows": 15, "held_out_rows": 4, "dropped": {text: 1}}
    summary = {
        "format_version": 1,
        "recipe": recipe,
        "output_dir": str(folder.resolve()),
        "status": "finished",
        "steps": run["steps"],
        "eval_after": scores or None,
        "tokens_per_second": 4321.0,
        "ranks": [
            {"rank": rank, "peak_memory_gib": peak, "memory_gib": {f"cuda:{rank}": {"loaded": 3.5, "peak": peak}}}
            for rank, peak in enumerate((7.25, 6.75))
        ],
        "data": counts,
    }
    if verdict:
        summary["verdict"] = {
            "kind": "learnt",
            "text": "The verdict.",
            "next": "",
            "notes": [],
            "failed": False,
        } | verdict
    audit = {"source": text, "counts": counts, "max_length": 32, "lengths": [[17, 32, 19]], "held_out_digest": rows}
    audit |= {"notes": [text], "warnings": [text], "examples": [{"tokens": 5, "pieces": [["trained", text]]}]}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "audit.json").write_text(json.dumps(audit))
    (folder / "model").mkdir()
    (folder / "model" / "adapter_model.safetensors").write_bytes(b"weights")
    return folder


def write_evaluation(folder, text="hello"):
    def metric(label, unit, verdict, *estimates):
        sides = (dict(zip(("value", "low", "high"), one, strict=True)) for one in estimates)
        compared = dict(zip(("base", "tuned", "change"), sides, strict=True))
        return {"label": label, "unit": unit, "rows": 40, "verdict": verdict, **compared}

    metrics = {
        "loss": metric("loss", "number", "better", (1.5, 1.4, 1.6), (1.25, 1.15, 1.35), (-0.25, -0.3, -0.2)),
        "ends": metric(
            "replies that end", "share", "within noise", *[(share, None, None) for share in (0.5, 0.6, 0.1)]
        ),
    }
    samples = [{"prompt": text, "reference": None, "base": f"before: {text}", "tuned": f"after: {text}"}]
    content = {"data": text, "rows": 40, "base": text, "metrics": metrics, "samples": samples, "notes": [text]}
    (folder / "evaluations").mkdir(exist_ok=True)
    (folder / "evaluations" / "held-out.json").write_text(json.dumps(content))
