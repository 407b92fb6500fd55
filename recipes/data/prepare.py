"""Prepares a run's data, from its config to tokenized training and held-out sets.

readers/     turn files, tables and hub datasets into rows
formats/     turn rows into examples: chats, pairs and documents
row_kinds/   turn examples into the sequences that a recipe trains on, with the help of tokenize/
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from recipes.core.config import Config, DatasetConfig
from recipes.core.errors import Problems, UserError
from recipes.core.plugin import Plugin
from recipes.core.rows import RowKind
from recipes.core.run import BaseModel, PreparedData
from recipes.data import audit
from recipes.data.batches import open_content
from recipes.data.corrections import Corrections
from recipes.data.end_token import choose_stop_token, end_token_to_train
from recipes.data.examples import HasImages, Remark, Remarks, TokenRow
from recipes.data.formats.detection import check_format
from recipes.data.formats.images import IGNORE_IMAGES_HINT
from recipes.data.general import everyday_chat_rows
from recipes.data.prompt_rules import PromptRules, adds_words
from recipes.data.readers.hub import cached_revision
from recipes.data.readers.selection import Selection, ineffective_settings, select_sources
from recipes.data.readers.source import Source
from recipes.data.row_counts import RowCounts, shared_by_all
from recipes.data.source_tokenizer import SourceTokenizer
from recipes.data.store import TokenizedSource
from recipes.data.tokenize.labels import BRIDGED
from recipes.data.tokenize.template import template_source
from recipes.data.tokenize.tokenizer import Vocabulary, load_vocabulary
from recipes.images.references import BadImage
from recipes.run_folder.identity import digest_of
from recipes.run_folder.prompts import SeenPrompts
from recipes.system.permissions import keep_as_private_as

DEFAULT_MAX_LENGTH = 2048
_NO_LIMIT = 1 << 24  # tokens, for a model whose positions have no end. No row may have this many characters


def check_data(config: Config, *, has_table: bool) -> None:
    """Raise one error that lists every mistake in the data's settings that can be found without reading the rows.

    `has_table` says that the rows are passed from Python, in place of `dataset.path`.
    """
    dataset = config.dataset
    problems = Problems()
    with problems.collecting():
        stand_in_table: list[Any] | None = [] if has_table else None
        sources = select_sources(dataset, table=stand_in_table).all
        for source in sources:
            problems.add(check_format(source.config))
            with problems.collecting():
                source.find()
        problems.add(ineffective_settings(sources, config))

    with problems.collecting():
        if config.model.chat_template:
            template_source(config.model.chat_template)

    if dataset.eval_path and "dataset.eval_fraction" in config.given and dataset.eval_fraction != 0:
        problems.add(["both dataset.eval_path and dataset.eval_fraction choose the held-out rows. Leave one out."])
    if dataset.eval_rows and (dataset.eval_path or dataset.eval_split):
        problems.add(["dataset.eval_rows takes rows from the training data, but others are named. Leave one out."])
    problems.raise_if_any()


def prepare_data(
    config: Config,
    model: BaseModel,
    plugins: Mapping[str, Plugin],
    rows: RowKind,
    *,
    table: Any = None,
    seen: SeenPrompts | None = None,
    left_out: Sequence[int] = (),
    takes_images: bool = True,
    rules: PromptRules | None = None,
) -> PreparedData:
    """Read, tokenize, split and perhaps pack the run's data as rows of the kind `rows`.

    `table` has rows that are passed from Python, in place of `dataset.path`. No row is held out whose prompt an earlier
    stage has `seen`, and no row is used whose prompt's digest is `left_out`.
    `rules` are given when the rows are only to be scored, and say how the finished run is prompted.
    """
    from recipes.data.split import pack, split_data  # imports `datasets`, which `check_data` should not wait for

    max_length = max_length_of(config, model.max_positions)
    selection = select_sources(config.dataset, sample=rows.sample, table=table)
    corrections = Corrections.of(config.dataset)
    source_tokenizer, tokenized = _tokenize_sources(
        config, model, plugins, rows, selection, max_length, rules, corrections, takes_images=takes_images
    )
    vocabulary = source_tokenizer.vocabulary

    remarks = [Remark(note) for note in vocabulary.notes]
    if config.dataset.max_length not in ("auto", "none", max_length):
        remarks.append(Remark(f"max_length is {max_length:,}, the model's limit, not {config.dataset.max_length:,}"))
    counts = _add_up_counts(selection.all, tokenized, max_length, model.max_positions, remarks)
    if any(remark.text in counts.notes for remark in BRIDGED.values()):  # the saved template must do as these rows did
        vocabulary.template.keep_bridge()

    training, evaluation = _separate_evaluation(selection, tokenized)
    classes = counts.classes if rows.imitates else ()
    seen = seen or SeenPrompts.nothing()
    split = split_data(selection.training, training, evaluation, config.dataset, seen, classes, left_out)
    if corrections:
        remarks += corrections.remarks(counts, selection.training)
    remarks += audit.row_remarks(counts, config.model.chat_template)
    remarks += audit.image_remarks(counts, config.dataset, vocabulary.vision)
    remarks += split.remarks

    stop_id = choose_stop_token(model, vocabulary, source_tokenizer.labeller.stop_token_id, counts.formats)
    added_tokens = dict(vocabulary.added)
    if rules is None:  # rows that are only scored teach nothing
        added_tokens |= end_token_to_train(config, model, vocabulary, stop_id, counts.formats, remarks)

    if rows.imitates and rules is None:
        remarks += audit.remarks_on_json_replies(counts)

    train = split.train
    if config.trainer_settings.get("packing"):
        train = pack(train, split.digest, max_length, config.trainer_settings.get("packing_strategy", "bfd"))
        remarks.append(Remark(f"{len(split.train):,} training rows were packed into {len(train):,} sequences"))

    return PreparedData(
        name=selection.name,
        described=selection.description,
        train=train,
        held_out=split.held_out,
        tokenizer=vocabulary.tokenizer,
        stop_token_id=stop_id,
        max_length=max_length,
        audit=audit.summarise(counts),
        digest=_data_digest(split.digest, vocabulary, added_tokens, len(train)),
        in_file_order=split.in_file_order,
        lengths=dict(sorted(counts.lengths.items())),
        prompts=split.prompts,
        origins=split.origins,
        classes=classes,
        reply_schema=counts.reply_schema if rows.imitates else None,
        has_exact_replies=rows.imitates and counts.has_exact_replies,
        system_prompt=shared_by_all(source.counts.system_prompts for source in training) or None,
        prompt_pieces=_shared_prompt_pieces(training),
        longest_reply=counts.longest_reply,
        has_thoughts=counts.has_thoughts,
        drift_rows=everyday_chat_rows("drift", vocabulary, model, config.dataset),
        retained_rows=_retained_rows(config, vocabulary, model),
        vision=vocabulary.vision,
        revision=_hub_revision(config.dataset, selection),
        added_token_ids=tuple(added_tokens.values()),
        template_options=vocabulary.template.thinking.for_inference(counts.notes),
        notes=_unique_texts(remarks, are_warnings=False),
        warnings=_unique_texts(remarks, are_warnings=True),
    )


def max_length_of(config: Config, limit: int | None) -> int:
    """Return `dataset.max_length` as a number of tokens, for a model that has `limit` positions.

    A length beyond the model's limit is refused if the user typed it for this model, and else lowered to the limit.
    """
    asked = config.dataset.max_length
    if asked == "auto":
        return min(DEFAULT_MAX_LENGTH, limit or DEFAULT_MAX_LENGTH)
    if asked == "none":
        return limit or _NO_LIMIT
    if not limit or asked <= limit:
        return asked

    # A preset's length is meant for any model, and so is TRL's.
    if "dataset.max_length" not in config.given or config.dataset.format == "trl":
        return limit
    raise UserError(f"dataset.max_length={asked} is more than the model's {limit} positions. Use {limit} or less.")


def _tokenize_sources(
    config: Config,
    model: BaseModel,
    plugins: Mapping[str, Plugin],
    kind: RowKind,
    selection: Selection,
    max_length: int,
    rules: PromptRules | None,
    corrections: Corrections | None,
    *,
    takes_images: bool,
) -> tuple[SourceTokenizer, list[TokenizedSource]]:
    """Tokenize every selected source, and return the tokenizer that was used and each source's tokens.

    The rows are first taken for text, which needs no image processor. At the first image, the model's processor is
    loaded and all sources are tokenized again.
    """
    has_own_prompt = any(adds_words(source.config.prompt) for source in selection.training)
    vocabulary = load_vocabulary(config.model, model, has_own_prompt=has_own_prompt)
    tokenizer = SourceTokenizer(vocabulary, model, max_length, kind, rules)
    keep_as_private_as(file for source in selection.all for file in source.local_files)

    with ExitStack() as stack:
        contents = [stack.enter_context(open_content(source, plugins, corrections)) for source in selection.all]
        try:
            return tokenizer, [tokenizer.tokenize(content) for content in contents]
        except HasImages as first_image:
            origin = str(first_image)
            _check_images_are_allowed(config, origin, takes_images=takes_images)
            vocabulary = _load_vocabulary_with_vision(config, model, origin, has_own_prompt=has_own_prompt)
            tokenizer = SourceTokenizer(vocabulary, model, max_length, kind, rules)
            return tokenizer, [tokenizer.tokenize(content) for content in contents]


def _check_images_are_allowed(config: Config, origin: str, *, takes_images: bool) -> None:
    """Refuse the image in the row at `origin` if the recipe or a training setting cannot handle images."""
    if not takes_images:
        raise UserError(f"{origin} has an image, and {config.recipe} takes none. Use sft or dpo. {IGNORE_IMAGES_HINT}")
    for key in ("packing", "padding_free"):
        if config.trainer_settings.get(key):
            raise UserError(f"{origin} has an image, which train.{key} cannot place. Leave that key out.")


def _load_vocabulary_with_vision(config: Config, model: BaseModel, origin: str, *, has_own_prompt: bool) -> Vocabulary:
    """Load the tokenizer with the model's image processor, or say that the model cannot take the image at `origin`."""
    try:
        return load_vocabulary(config.model, model, config.dataset.max_pixels, has_own_prompt=has_own_prompt)
    except BadImage as error:
        fix = "Name a model that takes images, such as model=smolvlm_256m or model=qwen3_vl_8b."
        raise UserError(f"{origin} has an image, but {error}\n{fix} {IGNORE_IMAGES_HINT}") from None


def _add_up_counts(
    sources: Sequence[Source],
    tokenized: Sequence[TokenizedSource],
    max_length: int,
    max_positions: int | None,
    remarks: Remarks,
) -> RowCounts:
    """Return the row counts of all sources together, and append the remarks about each source to `remarks`.

    A source that has no rows left is refused.
    """
    total = RowCounts()
    for source, tokens in zip(sources, tokenized, strict=True):
        if not tokens.counts.kept:
            raise UserError(audit.no_rows_message(str(source), tokens.counts, max_length, max_positions))
        total.add(tokens.counts)
        remarks.extend(source.file_remarks)
        remarks.extend(audit.source_warnings(str(source), tokens.counts, max_length, max_positions))
    return total


def _separate_evaluation(
    selection: Selection, tokenized: list[TokenizedSource]
) -> tuple[list[TokenizedSource], TokenizedSource | None]:
    """Return the training sources' tokens, and the tokens of the held-out source, which is the last if there is one."""
    if selection.held_out:
        return tokenized[:-1], tokenized[-1]
    return tokenized, None


def _data_digest(split_digest: str, vocabulary: Vocabulary, added_tokens: dict[str, int], train_size: int) -> str:
    """Return the digest of the prepared data. It is part of a stored run's identity, so its parts must not change."""
    parts = [split_digest, vocabulary.tokenizer.chat_template, added_tokens, train_size]
    if vocabulary.vision:
        parts.append(vocabulary.vision.settings)
    return digest_of(parts)


def _shared_prompt_pieces(training: Sequence[TokenizedSource]) -> tuple[str, ...]:
    """Return the pieces of the prompt template that every training row was put into, or none if the rows differ."""
    as_json = shared_by_all(source.counts.prompt_templates for source in training)
    if not as_json:
        return ()
    return tuple(json.loads(as_json))


def _retained_rows(config: Config, vocabulary: Vocabulary, model: BaseModel) -> list[TokenRow]:
    """Return the everyday chats on which `train.retain` keeps the model close to its base, or none if that is off."""
    if not config.train.retain:
        return []
    rows = everyday_chat_rows("retain", vocabulary, model, config.dataset)
    if not rows:
        raise UserError("train.retain needs chats, and none fits this template and system prompt. Leave it out.")
    return rows


def _hub_revision(dataset: DatasetConfig, selection: Selection) -> str | None:
    """Return the commit of the hub dataset that was read, or None if the rows are not from the hub."""
    if dataset.path and selection.training[0].is_on_hub:
        return cached_revision(dataset.path, dataset)
    return None


def _unique_texts(remarks: Remarks, *, are_warnings: bool) -> tuple[str, ...]:
    """Return the texts of either the warnings or the notes among `remarks`, in order and each once."""
    texts = [remark.text for remark in remarks if remark.is_warning == are_warnings]
    return tuple(dict.fromkeys(texts))
