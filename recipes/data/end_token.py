"""An end token that the model has never learnt. Some base models ship the template of their chat sibling."""

from __future__ import annotations

from collections.abc import Iterable

from recipes.core.config import Config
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
    remarks.append(Remark(f"{unknown}, so its embeddings are trained too"))
    return {token: stop}


def _can_learn(config: Config, model: BaseModel, vocabulary: Vocabulary, stop: int) -> bool:
    """False where the model does not know the token, and a new adapter would leave its row frozen."""
    if not config.adapter.enabled or model.adapter:
        return True
    if "lm_head" in (config.adapter.passed_on.get("modules_to_save") or ()):
        return True
    return stop in (*model.stop_token_ids, vocabulary.tokenizer.eos_token_id, *vocabulary.added.values())
