"""The typed, frozen config. Defaults live in `conf/`; each description here completes "expected ..."."""

from __future__ import annotations

import codecs
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from recipes.core.figures import LOSS, REWARD, MainFigure

Auto = Literal["auto"]
Precision = Literal["bf16", "fp16", "fp32", "fp8"]
RECIPES = ("sft", "dpo", "kto", "distill", "grpo")
# The keys whose `auto` is settled once the model and the rows are known.
BATCH_SIZE = "train.batch_size"
EPOCHS = "train.num_train_epochs"
RATE = "train.learning_rate"
RATE_OF_ADAPTER = "default_learning_rate.adapter"
RATE_OF_FULL = "default_learning_rate.full"
# The values of PEFT's `init_lora_weights` with which a new adapter changes nothing until it is trained.
_NEUTRAL_STARTS = (True, "gaussian")
# The beginnings of those with which the adapter takes a part of the base weights out of them.
_STARTS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "loftq", "corda", "astra", "lora_ga")


def expand_home(path: str) -> str:
    """Return the path with a leading `~` or `~user` replaced by that home folder."""
    if not path.startswith("~"):
        return path
    try:
        return str(Path(path).expanduser())
    except RuntimeError:  # `~name` where there is no such user is an ordinary file name
        return path


def reward_file(named: str) -> str | None:
    """Return the file of a reward that is named as `FILE.py` or `FILE.py:FUNCTION`, or None for a built-in one."""
    match = re.fullmatch(r"(?!regex:)(.+\.py)(:\w+)?", named, re.DOTALL)
    return match[1] if match else None


def _check_encoding(name: str) -> str:
    """Return the name if it is `auto` or that of a text encoding, and else raise `ValueError`."""
    try:
        if name != "auto":
            "".encode(codecs.lookup(name).name)  # some codecs, such as hex, are not for text
    except LookupError as error:
        raise ValueError(error) from None
    return name


def _one_text_as_list(value: Any) -> Any:
    """Let a key that takes a list of names be given a single name."""
    return [value] if isinstance(value, str) else value


def _number_as_text(value: Any) -> Any:
    """Let a key that takes text be given `2024`, which YAML and Hydra read as a number."""
    return str(value) if isinstance(value, int | float) else value


Label = Annotated[str, BeforeValidator(_number_as_text)]
PathText = Annotated[str, Field(min_length=1), AfterValidator(expand_home)]
Share = Annotated[float, Field(ge=0, lt=1)]
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Section(BaseModel):
    """A part of the config. It is frozen, converts no types, and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


class OpenSection(Section):
    """A section whose other keys belong to a library's config class, under that library's names."""

    model_config = ConfigDict(extra="allow")

    @property
    def passed_on(self) -> dict[str, Any]:
        """The settings that go to the library's config class as they are."""
        return dict(self.model_extra or {})


class ModelConfig(Section):
    name: PathText = Field(description="a hub id, a model folder or an earlier run's folder")
    revision: str | None = Field(description="a branch, tag or commit on the hub")
    chat_template: PathText | None = Field(description="a template's name or a Jinja file")
    add_tokens: list[Annotated[str, Field(pattern=r"\S")]] = Field(
        description="""a list of quoted tokens, as in "model.add_tokens=['<a>','<b>']\""""
    )
    public_name: str | None = Field(default=None, description="a hub id or a folder")  # for adapter_config.json
    train_end_token: bool = Field(default=True, description="true or false")
    quantization: str = Field(description="none, nf4 or int8")
    shape: dict[str, Any] | None = Field(
        default=None, exclude=True, description="the fields of a config.json, and the model's `name`"
    )
    trust_remote_code: bool = Field(description="true or false")


class DatasetConfig(Section):
    path: PathText | None = Field(description="a file, folder, glob or hub id")
    mix: list[PathText | dict[str, Any]] = Field(
        description="a list of sources, such as [a.csv,b.csv] or [{path:a.csv,weight:3},{path:b.csv,weight:1}]"
    )
    revision: str | None = Field(description="a branch, tag or commit of a hub dataset")
    subset: str | None = Field(description="the name of one of a hub dataset's configurations")
    data_dir: str | None = Field(description="a folder inside a hub dataset")
    split: str = Field(description="the name of a hub dataset's split")
    encoding: Annotated[str, AfterValidator(_check_encoding)] = Field(description="auto or a name such as cp1252")
    separator: Annotated[str, Field(pattern=r'^(auto|tab|[^"\r\n])$')] = Field(description="auto, tab or one character")
    header: PositiveInt | Annotated[list[str], Field(min_length=1)] | Auto = Field(
        description="auto, the number of the header's line, or the columns' names, such as [prompt,completion]"
    )
    quotes: bool | Auto = Field(default="auto", description="auto, true or false")
    sheet: str | None = Field(description="the name of a workbook's sheet")
    documents: Literal["auto", "file", "line", "paragraph"] = Field(description="auto, file, line or paragraph")
    skip_broken: bool = Field(description="true or false")
    format: str = Field(description="auto or a format's name")
    columns: dict[str, str] = Field(description="a map from our field to your column, such as {prompt:ask}")
    ignore_columns: list[str] | Literal["all"] = Field(
        default=[], description="a list of columns such as [notes,rating], or all"
    )
    keep: dict[str, list[str | int | float | bool]] = Field(
        default={}, description="a map from a column to the values of the rows to keep, such as {stars:[4,5]}"
    )
    corrections: PathText | None = Field(default=None, description="a list that `suspects` wrote, with your decisions")
    explode: str | None = Field(default=None, description="the keys that lead to lists of rows, such as paragraphs.qas")
    prompt: str | None = Field(default=None, description="text with {column} fields")
    completion: str | Annotated[list[str], Field(min_length=1)] | None = Field(
        default=None, description="text with {column} fields, or a list of columns such as [name,city]"
    )
    system_prompt: str | None = Field(description="text")
    images: Literal["auto", "fetch", "ignore"] = Field(default="auto", description="auto, fetch or ignore")
    image_root: PathText | None = Field(default=None, description="the folder that the images' paths start from")
    max_pixels: PositiveInt | Auto = Field(default="auto", description="auto or a number of pixels, such as 262144")
    train_on: Literal["replies", "last_reply", "all", "completion"] = Field(description="replies, last_reply or all")
    max_length: Annotated[int, Field(ge=2)] | Literal["auto", "none"] = Field(
        description="auto, none or a number of tokens, 2 or more"
    )
    long_replies: Literal["drop", "cut"] = Field(default="drop", description="drop or cut")
    max_prompt_length: PositiveInt | None = Field(default=None, description="a number of tokens, 1 or more")
    max_rows: PositiveInt | None = Field(description="a number of rows, 1 or more")
    eval_path: PathText | None = Field(description="a file, folder, glob or hub id")
    eval_split: str | None = Field(default=None, description="the name of a split")
    eval_rows: PositiveInt | None = Field(default=None, description="a number of rows, 1 or more")
    eval_fraction: Share | Auto = Field(description="auto or a share from 0 to below 1")
    min_eval_rows: NonNegativeInt = Field(default=30, description="a number of rows, 0 or more")
    stratify: bool = Field(default=True, description="true or false")
    eval_overlap: Literal["drop", "keep"] = Field(default="drop", description="drop or keep")
    seed: NonNegativeInt = Field(description="a whole number, 0 or more")

    @property
    def templates(self) -> dict[str, str | list[str]]:
        """The `prompt` and `completion` settings that are given. Each builds that field from a row's columns."""
        return {name: text for name, text in (("prompt", self.prompt), ("completion", self.completion)) if text}

    @property
    def corrects_held_out_rows(self) -> bool:
        """Whether the held-out rows come from data that `corrections` has changed, and so may lack its hard rows."""
        return bool(self.corrections) and not (self.eval_path or self.eval_split)

    def ignores(self, column: object) -> bool:
        """Whether the user has said that this column plays no part if it is not used."""
        return self.ignore_columns == "all" or str(column) in self.ignore_columns


class QuantizationConfig(Section):
    name: str = Field(description="auto, none, nf4 or int8")
    double_quant: bool = Field(default=True, description="true or false")


class AdapterConfig(OpenSection):
    name: Literal["lora", "dora", "none"] = Field(description="lora, dora or none")
    r: PositiveInt = Field(default=16, description="a whole number, 1 or more")
    alpha: PositiveInt | Annotated[float, Field(gt=0)] = Field(default=32, description="a number above 0")
    dropout: Share = Field(default=0.0, description="a share from 0 to below 1")
    target_modules: str | list[str] = Field(
        default="all-linear", description="all-linear or a list such as [q_proj,v_proj]"
    )
    # Left out where it is false, so that runs on text keep their names.
    vision: bool = Field(default=False, exclude_if=lambda vision: not vision, description="true or false")

    @property
    def enabled(self) -> bool:
        return self.name != "none"

    @property
    def start(self) -> bool | str:
        """How the adapter's first values are chosen: PEFT's `init_lora_weights`."""
        return self.passed_on.get("init_lora_weights", True)

    @property
    def starts_neutral(self) -> bool:
        """Whether a new adapter changes nothing until it is trained."""
        return self.start in _NEUTRAL_STARTS

    @property
    def shares_base_weights(self) -> bool:
        """Whether turning the adapter off brings the base model back."""
        changes_weights = str(self.start).lower().startswith(_STARTS_THAT_CHANGE_THE_BASE)
        trains_biases = self.passed_on.get("bias", "none") != "none"
        return self.enabled and not changes_weights and not trains_biases

    @property
    def reads_base_weights(self) -> bool:
        """Whether the adapter's first values are computed from the weights that it adapts."""
        return self.enabled and (self.name == "dora" or self.start not in (*_NEUTRAL_STARTS, False))


class ParallelConfig(Section):
    name: str = Field(description="auto, single, ddp, fsdp, zero2, zero3 or split")
    offload: bool = Field(description="true or false")
    context: PositiveInt | Auto = Field(default="auto", description="auto or a number of ranks, 1 or more")
    replicas: PositiveInt | Auto = Field(default="auto", description="auto or a number of copies, 1 or more")
    join_timeout: Annotated[float, Field(gt=0, le=1e6)] = Field(description="a number of seconds")
    stall_timeout: Annotated[float, Field(ge=0)] = Field(description="a number of seconds, or 0 for no limit")


class TrainConfig(OpenSection):
    batch_size: PositiveInt = Field(description="auto or a number of rows, 1 or more")
    micro_batch_size: PositiveInt | Auto = Field(description="auto or a number of rows, 1 or more")
    learning_rate: Rate | Auto = Field(description="auto or a number such as 2e-4")
    num_train_epochs: Annotated[float, Field(gt=0, allow_inf_nan=False)] = Field(description="auto or a number above 0")
    max_steps: PositiveInt | Literal[-1] = Field(description="a number of steps, or -1 to go by epochs")
    seed: Annotated[int, Field(ge=0, lt=2**32)] = Field(description="a whole number, 0 or more")
    retain: Share = Field(default=0.0, description="a share from 0 to below 1")


class TeacherConfig(Section):
    name: PathText | None = Field(default=None, description="a hub id, a model folder or an earlier run's folder")
    revision: str | None = Field(default=None, description="a branch, tag or commit on the hub")
    quantization: str = Field(default="auto", description="auto, none, nf4 or int8")
    replies: Literal["auto", "student"] = Field(default="auto", description="auto or student")


class LearningRates(Section):
    adapter: Rate = Field(description="auto or a number such as 2e-4")
    full: Rate = Field(description="auto or a number such as 1e-5")


class Config(Section):
    recipe: str
    overrides: tuple[str, ...] = Field(exclude=True)
    # The keys that the command set itself, as against those it left to defaults and presets.
    given: frozenset[str] = Field(exclude=True)
    # The keys that were left at `auto`. Until the rows are known, each holds the value for a large file and model.
    automatic: frozenset[str] = Field(default=frozenset(), exclude=True)
    # The arguments after the command's name as they were typed, with Hydra's flags, or those given to `train`.
    arguments: tuple[str, ...] = Field(default=(), exclude=True)
    experiment: str | None = Field(default=None, exclude=True)  # the option that Hydra took from that group
    hydra_files: tuple[Path, ...] = Field(default=(), exclude=True)  # what Hydra writes before the run starts
    reasons: dict[str, str] = Field(default={}, exclude=True)  # for each `train.*` key that a rule then chose

    model: ModelConfig
    dataset: DatasetConfig
    quantization: QuantizationConfig
    adapter: AdapterConfig
    parallel: ParallelConfig
    precision: Precision | Auto = Field(description="auto, bf16, fp16, fp32 or fp8")
    devices: PositiveInt | Annotated[list[NonNegativeInt], Field(min_length=1)] | Auto = Field(
        description="auto, a count, or a list of GPUs such as [4,5]"
    )
    hardware: str = Field(description="auto, a GPU's name such as t4, or its memory such as 24gb")
    speed: Literal["auto", "off"] = Field(description="auto or off")
    train: TrainConfig
    default_learning_rate: LearningRates
    # Only a recipe that lists one of these two in its `own_keys` takes it.
    teacher: TeacherConfig = Field(default=TeacherConfig(), exclude_if=lambda teacher: teacher.name is None)
    rewards: Annotated[list[str], BeforeValidator(_one_text_as_list)] = Field(
        default=[], exclude_if=lambda rewards: not rewards, description="a list such as [final_number,my_file.py]"
    )
    output_dir: PathText | None = Field(description="a folder")
    resume: PathText | None = Field(description="a run's folder")
    same_rows_as: PathText | None = Field(default=None, exclude=True, description="a run's config.yaml")
    allow_code: bool = Field(description="true or false")
    checkpoint_minutes: Rate = Field(description="a number of minutes, or 0 for no checkpoints by the clock")
    curve_points: NonNegativeInt | Auto = Field(default="auto", description="auto or a number of points, 0 or more")
    final_weights: Literal["best", "last"] = Field(default="best", description="best or last")
    keep_optimizer: bool = Field(default=False, description="true or false")
    force: bool = Field(description="true or false")
    fresh: bool = Field(description="true or false")
    objective: str = Field(
        default="auto", min_length=1, exclude=True, description="auto, a figure such as loss, max:NAME or min:NAME"
    )
    tags: Annotated[list[Label], BeforeValidator(_one_text_as_list)] = Field(
        default=[], exclude=True, description="a list of words such as [baseline,v2]"
    )
    notes: Label | None = Field(default=None, exclude=True, description="text")
    needs: dict[str, str] = Field(exclude=True, description="a map from each key that must be given to what it is for")
    plugins: dict[str, dict[str, Any] | None] = Field(
        description="+plugins.NAME._target_=module.Class, or null to remove one"
    )

    @model_validator(mode="before")
    @classmethod
    def _read_off_as_text(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Turn `speed: false` into `off`, since YAML reads an unquoted `off` as false."""
        if values.get("speed") is False:
            return {**values, "speed": "off"}
        return values

    def unmet_needs(self, *, has_table: bool = False) -> dict[str, str]:
        """Return the keys that an experiment leaves to its user and the command does not give, with what each is for.

        Rows may be given in several ways, and any of them meets a need for `dataset.path`.
        """
        command_chooses_data = not self.given.isdisjoint(("dataset", "dataset.path", "dataset.mix"))
        has_data = has_table or (command_chooses_data and (self.dataset.path or self.dataset.mix))
        met = set(self.given - {"dataset.path"})
        if has_data:
            met.add("dataset.path")
        return {key: what for key, what in self.needs.items() if key not in met}

    def given_in(self, section: str) -> set[str]:
        """Return the names of the keys in a section that the command sets, such as {"r"} for `adapter.r=8`."""
        return {key.split(".")[1] for key in self.given if key.startswith(f"{section}.")}

    def with_values(self, values: Mapping[str, Any]) -> Config:
        """Return a copy with other values for these keys, such as `final_weights` or `train.seed`."""
        config = self
        for key, value in values.items():
            section, _, name = key.rpartition(".")
            if section:
                config = config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})
            else:
                config = config.model_copy(update={name: value})
        return config

    @property
    def learning_rate(self) -> float:
        """The rate that the run trains at: the one that is given, or else the automatic one."""
        if self.train.learning_rate != "auto":
            return self.train.learning_rate
        return self.auto_learning_rate

    @property
    def auto_learning_rate(self) -> float:
        """What `train.learning_rate=auto` means for this run."""
        if self.adapter.enabled:
            return self.default_learning_rate.adapter
        return self.default_learning_rate.full

    @property
    def main_figure(self) -> MainFigure:
        """The figure by which the run's progress is judged."""
        return REWARD if self.rewards else LOSS

    @property
    def trainer_settings(self) -> dict[str, Any]:
        """The `train.*` keys that are fields of TRL's config."""
        settings = self.train.model_dump(exclude={"batch_size", "micro_batch_size", "retain"})
        if settings.get("load_best_model_at_end") and not settings["save_steps"]:  # any that is scored may be best
            settings["save_steps"] = settings["eval_steps"] or settings["logging_steps"]
        return {**settings, "learning_rate": self.learning_rate}

    @property
    def chooses_checkpoints(self) -> bool:
        """Whether it is left to the fast path which layers' activations are checkpointed."""
        return self.speed == "auto" and not any(key.startswith("activation_") for key in self.trainer_settings)

    def steps_per_epoch(self, rows: int) -> int:
        """Return the number of steps that take each of so many rows once. The last step may be short."""
        return math.ceil(rows / self.train.batch_size)

    def steps(self, rows: int) -> int:
        """Return the number of steps of a run on so many rows: `train.max_steps`, or else those of its epochs."""
        if self.train.max_steps > 0:
            return self.train.max_steps
        return math.ceil(self.train.num_train_epochs * self.steps_per_epoch(rows))
