"""The lines after an export: where it is, what its checks found, and how to run it."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal

from recipes.data.prompt_rules import PromptRules
from recipes.data.rules_of_run import classes_of, prompt_rules_of
from recipes.export.options import ExportOptions
from recipes.export.programs import CONVERTER, GET_LLAMA_CPP
from recipes.run_folder.failure import failure_note
from recipes.run_folder.finished_run import FinishedRun
from recipes.terminal.console import command_line, say, warn

_MOSTLY, _MUCH = 0.9, 0.25


def show_export(run: FinishedRun, order: ExportOptions, facts: Mapping[str, Any]) -> None:
    to = order.to
    size = sum(file.stat().st_size for file in (to.iterdir() if to.is_dir() else [to]))
    into = f", merged into the {facts['merged_into']} weights" if facts["merged_into"] else ""
    say(f"The model is in {to}: {decimal(size)} in {order.quantize or facts['precision']}{into}.", "bold")
    against = "the adapter's on those weights" if facts["merged_into"] == "original" else "the run's"
    whose = "the merged" if order.format == "gguf" else "its"
    error, limit = (f"{100 * facts[name]:.3g}%" for name in ("logit_error", "logit_tolerance"))
    say(f"Checked: {whose} logits on a test prompt are {error} off {against}; {facts['precision']} is allowed {limit}.")
    if facts["precision_reason"]:
        say(f"It is in {facts['precision']}, since {facts['precision_reason']}.")
    if facts["share_kept"] is not None and facts["share_kept"] < _MOSTLY:
        warn(
            f"the run's changes are so small that {facts['precision']} keeps only {facts['share_kept']:.0%} of "
            f"them. precision={'fp16 keeps more, and fp32' if facts['precision'] == 'bf16' else 'fp32 keeps'} all."
        )
    if run.plugins:
        warn(f"its plugins were not run, so whatever they did to the model is missing: {', '.join(run.plugins)}")
    failure = failure_note(run.folder)
    if failure:
        warn(failure)
    _show_defaults(prompt_rules_of(run), order)
    _show_classes(run)
    if order.format == "gguf":
        _show_gguf(run, order, facts)
    else:
        say("For heavy traffic, on a GPU:")
        say("  " + shlex.join(_vllm_command(order, facts)), "cyan")


def _show_gguf(run: FinishedRun, order: ExportOptions, facts: Mapping[str, Any]) -> None:
    to = order.to
    if facts["converted"]:
        say(
            f"llama.cpp's {CONVERTER} wrote the file, since Tunewright's own writer could not: {facts['why_converted']}"
        )
    else:
        say("Tunewright's own writer wrote the file.")
    if facts["llama_cpp"]:
        _show_llama_cpp(run, order, facts["llama_cpp"])
    elif order.checks:
        say(f"It was not tried in llama.cpp, as llama-server is not on the PATH. {GET_LLAMA_CPP}")
    if facts["ollama"]:
        _show_ollama(facts["ollama"])
    say("  " + shlex.join(["llama-cli", "--model", str(to / "model.gguf" if to.is_dir() else to)]), "cyan")
    if to.is_dir():
        say("  " + shlex.join(["ollama", "create", "my-model", "--file", str(to / "Modelfile")]), "cyan")


def _show_classes(run: FinishedRun) -> None:
    """Say that an exported classifier answers freely, and print the command that scores it that way."""
    classes = classes_of(run)
    if not classes:
        return
    settings = [f"run={run.folder}"]
    if run.step:
        settings.append(f"checkpoint={run.step}")
    say(f"Other programs do not hold it to the run's {len(classes)} labels. To see what it answers there:")
    say("  " + command_line("evaluate", *settings, "classes=false"), "cyan")


def _show_defaults(rules: PromptRules, order: ExportOptions) -> None:
    if rules.system_prompt:
        say(f"Its template gives the run's system prompt to a chat that has none: {rules.system_prompt}")
    if rules.template:
        say(f"Its template puts each message into the run's dataset.prompt: {str(rules.template)!r}")
    for name, value in rules.switches.items():
        say(f"Its template has {name}={value} by default, as in training.")
    if not order.samples:
        say("Its replies are greedy by default, as in evaluate.")


def _vllm_command(order: ExportOptions, facts: Mapping[str, Any]) -> list[str]:
    """vLLM samples whatever `do_sample` says, and rounds fp32 weights to 16 bits."""
    command = ["vllm", "serve", str(order.to)]
    if not order.samples:
        command += ["--override-generation-config", '{"temperature": 0}']
    if facts["precision"] == "fp32" and facts["precision_reason"]:
        command += ["--dtype", "float32"]
    return command


def _show_llama_cpp(run: FinishedRun, order: ExportOptions, found: Mapping[str, Any]) -> None:
    say(
        f"llama.cpp sees the tokens that training saw in {found['prompts']} prompts, "
        f"{found['held_out_prompts']} of them held out."
    )
    if not found["tokens"]:
        say("The run held out no rows that it could be scored on there.")
        return
    say(
        f"On {found['tokens']} held-out tokens, its likeliest is the run's for {found['top_token_agreement']:.1%}. "
        f"The loss is {found['loss']:.4f}, and the run's {found['run_loss']:.4f}: a cost of {found['loss_cost']:+.4f}."
    )
    before, after = run.summary.score_before("loss"), run.summary.score_after("loss")
    is_by_pair = "reward_accuracy" in (run.summary.eval_after or {})
    if before is None or after is None or is_by_pair or run.summary.score_after("token_accuracy") is None:
        return
    gain = before - after
    if order.quantize and found["loss_cost"] > _MUCH * gain > 0:
        fix = "Leave quantize= out." if order.quantize == "q8_0" else "quantize=q8_0 keeps more."
        warn(f"quantizing cost {found['loss_cost'] / gain:.0%} of the {gain:.4f} that tuning gained in loss. {fix}")


def _show_ollama(found: Mapping[str, Any]) -> None:
    if found["carries"]:
        tried = (
            f"Ollama writes {found['prompts']} prompts as training did"
            if found["prompts"]
            else "It was not tried in Ollama"
        )
        say(f"The Modelfile carries over {', '.join(found['carries'])}. {tried}.")
    if "tools" in found["carries"]:
        say("Ollama writes tools' JSON without spaces, so only there its tokens are not quite those of training.")
    for ability, reason in found["lacks"].items():
        warn(f"the Modelfile does not carry over {ability}: {reason}. llama.cpp's server has the template itself.")
