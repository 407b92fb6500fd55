"""The lines after an export: where it is, what its checks found, and how to run it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal

from recipes.data.prompt_rules import PromptRules
from recipes.data.rules_of_run import classes_of, prompt_rules_of
from recipes.export import commands
from recipes.export.options import ExportOptions
from recipes.export.programs import CONVERTER, GET_LLAMA_CPP
from recipes.run_folder.failure import failure_note
from recipes.run_folder.finished_run import FinishedRun
from recipes.terminal.console import command_line, say, warn

_MIN_SHARE_KEPT = 0.9  # warn if rounding keeps less than this share of the run's update
_MAX_QUANTIZATION_COST = 0.25  # warn if quantizing costs more than this share of the loss that tuning gained


def show_export(run: FinishedRun, options: ExportOptions, report: Mapping[str, Any]) -> None:
    """Print where the export is, what its checks found, and how to run it. `report` comes from `export_run`."""
    _show_location(options, report)
    _show_accuracy(options, report)
    if run.plugins:
        warn(f"its plugins were not run, so whatever they did to the model is missing: {', '.join(run.plugins)}")
    failure = failure_note(run.folder)
    if failure:
        warn(failure)
    _show_defaults(prompt_rules_of(run), options)
    _show_classes(run)

    if options.format == "gguf":
        _show_gguf(run, options, report)
    else:
        _show_vllm(run, options, report)
    if report["schema"]:
        _show_schema(options)


def _show_location(options: ExportOptions, report: Mapping[str, Any]) -> None:
    """Print the export's path, size and precision."""
    if options.to.is_dir():
        size = sum(file.stat().st_size for file in options.to.iterdir())
    else:
        size = options.to.stat().st_size
    line = f"The model is in {options.to}: {decimal(size)} in {options.quantize or report['precision']}"
    if report["merged_into"]:
        line += f", merged into the {report['merged_into']} weights"
    say(f"{line}.", "bold")


def _show_accuracy(options: ExportOptions, report: Mapping[str, Any]) -> None:
    """Print how far the export's logits are from the run's, and warn if rounding lost much of the run's update."""
    precision = report["precision"]
    subject = "its logits"
    if options.format == "gguf":
        subject = "the merged logits"
    reference = "the run's"
    if report["merged_into"] == "original":
        reference = "the adapter's on those weights"
    error = f"{100 * report['logit_error']:.3g}%"
    tolerance = f"{100 * report['logit_tolerance']:.3g}%"
    say(f"Checked: {subject} on a test prompt are {error} off {reference}; {precision} is allowed {tolerance}.")
    if report["precision_reason"]:
        say(f"It is in {precision}, since {report['precision_reason']}.")

    share_kept = report["share_kept"]
    if share_kept is not None and share_kept < _MIN_SHARE_KEPT:
        fix = "precision=fp32 keeps all."
        if precision == "bf16":
            fix = "precision=fp16 keeps more, and fp32 all."
        warn(f"the run's changes are so small that {precision} keeps only {share_kept:.0%} of them. {fix}")


def _show_defaults(rules: PromptRules, options: ExportOptions) -> None:
    """Print the defaults that the export takes from the run: its prompts, its template's switches, greedy replies."""
    if rules.system_prompt:
        say(f"Its template gives the run's system prompt to a chat that has none: {rules.system_prompt}")
    if rules.template:
        say(f"Its template puts each message into the run's dataset.prompt: {str(rules.template)!r}")
    for name, value in rules.switches.items():
        say(f"Its template has {name}={value} by default, as in training.")
    if not options.sampling:
        say("Its replies are greedy by default, as in evaluate.")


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


def _show_vllm(run: FinishedRun, options: ExportOptions, report: Mapping[str, Any]) -> None:
    """Print the command that serves the export with vLLM, and what vLLM cannot read in the model's replies."""
    say("For heavy traffic, on a GPU:")
    _show_command(commands.vllm_command(str(options.to), run, report, sampling=options.sampling))
    for feature in report["vllm"]["unparsed"]:
        say(f"No parser of vLLM's is known to fit this model's {feature}, so vLLM leaves them in a reply's text.")


def _show_schema(options: ExportOptions) -> None:
    """Print where the schema of the run's replies is, and the requests that send it to the servers."""
    file = options.schema_file
    say(f"The run's replies fit the JSON Schema in {file}. A server holds a reply to it only if the request sends it.")
    if options.format != "gguf":
        say("To vLLM, as response_format:")
        _show_command(commands.openai_request(file, commands.VLLM_PORT))
        return
    say("To llama-server, as response_format:")
    _show_command(commands.openai_request(file, commands.LLAMA_SERVER_PORT))
    if not options.is_one_file:
        say("To Ollama, as format:")
        _show_command(commands.ollama_request(file))


def _show_gguf(run: FinishedRun, options: ExportOptions, report: Mapping[str, Any]) -> None:
    """Print which writer made the GGUF file, how it did in llama.cpp and Ollama, and the commands that run it."""
    if report["converted"]:
        reason = report["why_converted"]
        say(f"llama.cpp's {CONVERTER} wrote the file, since Tunewright's own writer could not: {reason}")
    else:
        say("Tunewright's own writer wrote the file.")

    if report["llama_cpp"]:
        _show_llama_cpp(run, options, report["llama_cpp"])
    elif options.check:
        say(f"It was not tried in llama.cpp, as llama-server is not on the PATH. {GET_LLAMA_CPP}")
    if report["ollama"]:
        _show_ollama(report["ollama"])

    if options.is_one_file:
        gguf_commands = commands.gguf_commands(options.to, None)
    else:
        gguf_commands = commands.gguf_commands(options.to / "model.gguf", options.to / "Modelfile")
    for command in gguf_commands:
        _show_command(command)


def _show_llama_cpp(run: FinishedRun, options: ExportOptions, result: Mapping[str, Any]) -> None:
    """Print the result of the check in llama.cpp: the prompts that it tokenized, and its loss on held-out tokens."""
    say(
        f"llama.cpp sees the tokens that training saw in {result['prompts']} prompts, "
        f"{result['held_out_prompts']} of them held out."
    )
    if not result["tokens"]:
        say("The run held out no rows that it could be scored on there.")
        return
    say(
        f"On {result['tokens']} held-out tokens, its likeliest is the run's for {result['top_token_agreement']:.1%}. "
        f"The loss is {result['loss']:.4f}, and the run's {result['run_loss']:.4f}: "
        f"a cost of {result['loss_cost']:+z.4f}."
    )
    if options.quantize:
        _warn_of_costly_quantization(run, options.quantize, result["loss_cost"])


def _warn_of_costly_quantization(run: FinishedRun, quantization: str, loss_cost: float) -> None:
    """Warn if quantizing raised the held-out loss by a large share of what tuning had lowered it."""
    before = run.summary.score_before("loss")
    after = run.summary.score_after("loss")
    loss_is_per_pair = "reward_accuracy" in (run.summary.eval_after or {})
    loss_is_per_token = not loss_is_per_pair and run.summary.score_after("token_accuracy") is not None
    if before is None or after is None or not loss_is_per_token:
        return

    gain = before - after
    if gain > 0 and loss_cost > _MAX_QUANTIZATION_COST * gain:
        fix = "quantize=q8_0 keeps more."
        if quantization == "q8_0":
            fix = "Leave quantize= out."
        warn(f"quantizing cost {loss_cost / gain:.0%} of the {gain:.4f} that tuning gained in loss. {fix}")


def _show_ollama(result: Mapping[str, Any]) -> None:
    """Print which features of the chat template the Modelfile has, and warn of each one that it lacks."""
    if result["carries"]:
        outcome = "It was not tried in Ollama"
        if result["prompts"]:
            outcome = f"Ollama writes {result['prompts']} prompts as training did"
        say(f"The Modelfile carries over {', '.join(result['carries'])}. {outcome}.")
    if "tools" in result["carries"]:
        say("Ollama writes tools' JSON without spaces, so a prompt with tools is not quite as in training.")
    for feature, reason in result["lacks"].items():
        warn(f"the Modelfile does not carry over {feature}: {reason}. llama.cpp's server has the template itself.")


def _show_command(command: str) -> None:
    say("  " + command, "cyan")
