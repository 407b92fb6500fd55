"""An end token that the model has never learnt. Some base models ship the template of their chat sibling."""

from __future__ import annotations

from collections.abc import Iterable

from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.run import BaseModel
from recipes.data.examples import Remark, Remarks
from recipes.data.tokenize.tokenizer import Vocabulary

_WITHOUT_TEMPLATE = {"text", "tokenized", "tokenized_pairs", "segments"}


def end_token_to_train(
    config: Config, model: BaseModel, vocabulary: Vocabulary, stop: int, formats: Iterable[str], remarks: Remarks
) -> dict[str, int]:
    """The end token with its id, if the adapter must train its embeddings for the model to learn to stop."""
    if _WITHOUT_TEMPLATE.issuperset(formats) or _can_learn(config, model, vocabulary, stop):
        return {}
    token = vocabulary.tokenizer.convert_ids_to_tokens(stop)
    unknown = f"replies end on {token}, which this model does not stop on"
    if not config.model.train_end_token:
        warning = f"{unknown}, and an adapter may never learn. Add model.train_end_token=true."
        remarks.append(Remark(warning, is_warning=True))
        return {}
    if model.adapter:
        raise UserError(
            f"{unknown}, and the adapter that this run continues does not train it. Merge that adapter with "
            "recipes.export and name the result, or go on as it is with model.train_end_token=false."
        )
    remarks.append(Remark(f"{unknown}, so its embeddings are trained too"))
    return {token: stop}


def end_token_of(model: BaseModel, vocabulary: Vocabulary, of_template: int, formats: Iterable[str]) -> int:
    """The token that the run's model stops on. Plain text does not teach the template's, so it must not claim to."""
    if set(formats) == {"text"} and not _is_known(model, vocabulary, of_template):
        return vocabulary.tokenizer.eos_token_id
    return of_template


def _can_learn(config: Config, model: BaseModel, vocabulary: Vocabulary, stop: int) -> bool:
    """False where the model does not know the token, and the adapter would leave its row in the head frozen."""
    if not config.adapter.enabled or _is_known(model, vocabulary, stop):
        return True
    whole = config.adapter.passed_on.get("modules_to_save") or ()
    return "lm_head" in whole or "lm_head" in config.adapter.target_modules


def _is_known(model: BaseModel, vocabulary: Vocabulary, token: int) -> bool:
    """Whether the model stops on the token already, or is being trained to."""
    trained = (*model.adapter_token_ids, *vocabulary.added.values())
    return token in (*model.stop_token_ids, vocabulary.tokenizer.eos_token_id, *trained)
