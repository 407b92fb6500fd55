"""The chat template that an export carries, with which a server asks the model as Tunewright's own commands do."""

from __future__ import annotations

import copy
import dataclasses

from recipes.data.tokenize.preamble import write_rules_into_template
from recipes.data.tokenize.template import ChatTemplate
from recipes.export.gguf.server_variables import ignore_server_variables
from recipes.inference.prompting import Prompter
from recipes.models.vocabulary import AddedTokens
from recipes.run_folder.finished_run import FinishedRun

_MESSAGES_AS_PLAIN_TEXT = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


def tokens_to_export(run: FinishedRun, tokens: AddedTokens, prompter: Prompter, file_format: str) -> AddedTokens:
    """Return the run's tokens with a copy of its tokenizer, whose chat template alone writes `prompter`'s prompts.

    After a run on plain text, a GGUF file's template only joins the messages. A safetensors export keeps the chat
    template then, since a later stage may train on chats with it.
    """
    tokenizer = copy.deepcopy(tokens.tokenizer)
    if file_format == "gguf" and run.learnt_plain_text:
        tokenizer.chat_template = _MESSAGES_AS_PLAIN_TEXT
    elif tokenizer.chat_template:
        if "system" in prompter.template.lacks:  # a caller may send a system message, though no training row had one
            vision = run.vision if run.learnt_images else None
            ChatTemplate(tokenizer, vision).keep_bridge()
        write_rules_into_template(prompter.rules, tokenizer)
        if file_format == "gguf":
            ignore_server_variables(prompter, tokenizer)
    return dataclasses.replace(tokens, tokenizer=tokenizer)
