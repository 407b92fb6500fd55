"""Loads the tokenizer, and gives it the chat template that the run trains with and saves."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from recipes.core.config import ModelConfig
from recipes.core.errors import UserError, did_you_mean, first_line, missing_path
from recipes.core.hub import reading_model
from recipes.core.library_fields import package_folder
from recipes.core.run import BaseModel

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OURS = Path(__file__).parent / "templates"


def find_template(name: str) -> Path:
    """The file of `model.chat_template`: the user's own, or one that we or TRL ship."""
    if Path(name).is_file():
        return Path(name)
    if Path(name).suffix or "/" in name:
        raise UserError(missing_path("model.chat_template", name))
    theirs = package_folder("trl") / "chat_templates"
    known = {file.stem: file for folder in (theirs, _OURS) for file in folder.glob("*.jinja")}
    if name not in known:
        raise UserError(
            f"model.chat_template={name} is not a template.{did_you_mean(name, known)} "
            f"Name a Jinja file, plain, or one of TRL's in {theirs}, such as llama3 or qwen3."
        )
    return known[name]


def load_tokenizer(config: ModelConfig, model: BaseModel) -> tuple[PreTrainedTokenizerBase, str | None]:
    """The tokenizer, and the name of its template if that is not the model's own."""
    from transformers import AutoTokenizer

    source, revision = (str(model.adapter), None) if model.adapter else (model.name, model.revision)
    fix = "Copy the model's tokenizer files beside its config.json."
    try:
        with reading_model(source, revision, has_own_code=config.trust_remote_code):
            tokenizer = AutoTokenizer.from_pretrained(
                source, revision=revision, trust_remote_code=config.trust_remote_code
            )
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise UserError(f"the tokenizer of {source} cannot be loaded: {first_line(error)}\n{fix}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one where files are missing
        raise UserError(f"{source} has no tokenizer. {fix}")
    if tokenizer.eos_token is None:
        raise UserError(f"the tokenizer of {source} has no eos_token, so replies cannot end. Set one in its config.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token

    template = config.chat_template or (None if tokenizer.chat_template else "plain")
    if template:
        try:
            tokenizer.chat_template = find_template(template).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"model.chat_template={template} cannot be read as UTF-8: {first_line(error)}") from None
    return tokenizer, template
