"""Handles a chat template that ends replies on a token which the model has never learnt.

This happens because some base models ship the template of their chat sibling.
"""

from __future__ import annotations

from collections.abc import Iterable

from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.run import BaseModel
from recipes.data.examples import Remark, Remarks
from recipes.data.tokenize.tokenizer import Vocabulary

_FORMATS_WITHOUT_TEMPLATE = {"text", "tokenized", "tokenized_pairs", "segments"}


def choose_stop_token(model: BaseModel, vocabulary: Vocabulary, template_stop_id: int, formats: Iterable[str]) -> int:
    """Return the id of the token that the trained model will stop on. That is usually the chat template's end token.

    Plain text does not teach that token, so a run on plain text alone stops on EOS, unless the model knows the token.
    """
    if set(formats) == {"text"} and not _is_known(model, vocabulary, template_stop_id):
        return vocabulary.tokenizer.eos_token_id
    return template_stop_id


def end_token_to_train(
    config: Config, model: BaseModel, vocabulary: Vocabulary, stop_id: int, formats: Iterable[str], remarks: Remarks
) -> dict[str, int]:
    """Return `{token: id}` for the end token if the adapter must train its embeddings, and else an empty dictionary.

    The model could not otherwise learn to stop. A note or a warning about this is appended to `remarks`.
    """
    if _FORMATS_WITHOUT_TEMPLATE.issuperset(formats) or _can_learn(config, model, vocabulary, stop_id):
        return {}

    token = vocabulary.tokenizer.convert_ids_to_tokens(stop_id)
    problem = f"replies end on {token}, which this model does not stop on"
    if not config.model.train_end_token:
        warning = f"{problem}, and an adapter may never learn. Add model.train_end_token=true."
        remarks.append(Remark(warning, is_warning=True))
        return {}
    if model.adapter:
        raise UserError(
            f"{problem}, and the adapter that this run continues does not train it. Merge that adapter with "
            "recipes.export and name the result, or go on as it is with model.train_end_token=false."
        )
    remarks.append(Remark(f"{problem}, so its embeddings are trained too"))
    return {token: stop_id}


def _can_learn(config: Config, model: BaseModel, vocabulary: Vocabulary, stop_id: int) -> bool:
    """Return whether the model can learn to stop on the token with no further help.

    It cannot if it does not know the token and the adapter leaves the token's row in the output head frozen.
    """
    if not config.adapter.enabled or _is_known(model, vocabulary, stop_id):
        return True
    fully_trained = config.adapter.passed_on.get("modules_to_save") or ()
    return "lm_head" in fully_trained or "lm_head" in config.adapter.target_modules


def _is_known(model: BaseModel, vocabulary: Vocabulary, token_id: int) -> bool:
    """Return whether the model already stops on the token, or the token's embeddings are already being trained."""
    stop_ids = (*model.stop_token_ids, vocabulary.tokenizer.eos_token_id)
    trained_ids = (*model.adapter_token_ids, *vocabulary.added.values())
    return token_id in stop_ids or token_id in trained_ids
