"""The types of what a run stores about itself: `RunRecord` for config.yaml, and `Summary` for summary.json.

These types describe today's files. `migrate.py` brings an older file up to this form before anything else sees it.
"""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter

from recipes.config.presets import is_built_in
from recipes.core.config import (
    AdapterConfig,
    DatasetConfig,
    ModelConfig,
    Precision,
    QuantizationConfig,
    TeacherConfig,
    reward_file,
)
from recipes.core.figures import LOSS, REWARD, MainFigure

FORMAT_VERSION = 1

# The settings that may name a file or a folder, beside `dataset.mix` and `rewards`, which are lists.
_PATH_SETTINGS = (
    ("model", "name"),
    ("model", "chat_template"),
    ("dataset", "path"),
    ("dataset", "eval_path"),
    ("dataset", "corrections"),
    ("dataset", "image_root"),
    ("teacher", "name"),
)
# The keys that may differ between the nodes of one run: paths and devices. The fingerprints cover what the paths hold.
KEYS_THAT_DEPEND_ON_THE_NODE = (
    "model.name",
    "model.chat_template",
    "teacher.name",
    "rewards",
    "dataset.path",
    "dataset.mix",
    "dataset.eval_path",
    "dataset.corrections",
    "devices",
    "run.base_model",
    "run.started_in",
    "run.recipe_file",
    "run.result",
)
# A command that sets one of these keys asks for other rows, or for other tokens of the same rows.
KEYS_THAT_CHANGE_THE_ROWS = re.compile(
    r"(dataset|model|teacher|plugins|experiment|train\.packing).*|adapter(\.(name|target_modules|modules_to_save))?"
)
# What to tell the user when two runs differ in one of the digests under `run.result`.
RESULT_DIFFERENCES_IN_WORDS = {
    "data": "the tokenized rows differ: the data, the template, max_length or the split has changed",
    "model": "the model's weights differ",
    "teacher": "the teacher's weights or settings differ",
    "rewards": "the rewards or their code differ",
    "recipe_code": "your recipe's code differs",
    "plugins": "your plugins, their code or their options differ",
}
# With any value but null or those listed here, a setting runs code or sends something away.
_HARMLESS_VALUES: dict[tuple[str, str], tuple[Any, ...]] = {
    ("model", "trust_remote_code"): (False,),
    ("adapter", "megatron_config"): (),
    ("train", "push_to_hub"): (False,),
    ("train", "report_to"): ("none", [], ["none"]),
}


class Stored(BaseModel):
    """A part of a stored file. Unknown fields are ignored, since a later release may add some to this format."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Invocation(Stored):
    """A command that began or continued a run, and the state of the user's git repository at that time."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    command: str | None = None  # as it can be pasted into a shell, with its secrets hidden
    commit: str | None = None  # None outside a repository, and before its first commit
    uncommitted_changes: bool | None = None  # None if git could not tell


class RunOutline(Invocation):
    """The part of config.yaml's `run` section that a report shows. Any field may be missing."""

    # YAML may read a digest such as 1234e567 as a number.
    model_config = ConfigDict(coerce_numbers_to_str=True)

    recipe: str = ""
    recipe_file: str | None = None  # set if the recipe is the user's own
    # The score that ranks the runs of a user's recipe. It is recorded so that a report need not run the recipe's file.
    ranked_by: str | None = None
    steps: int | None = None  # as planned
    data_fingerprint: str | None = None  # a digest of the tokenized rows
    swept: dict[str, str] = {}  # in a sweep, the swept keys with this job's values
    ends_a_search: bool = False  # `tune` chose its settings, on other rows than its held-out ones
    versions: dict[str, str | None] = {}  # of Python and the libraries

    experiment: str | None = None
    tags: list[str] = []
    notes: str | None = None
    continued_by: list[Invocation] = []  # each later command or commit that differs from the one before it


class ResultDigests(Stored):
    """The digests of weights under `run.result`."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    model: str  # the base model's digest, followed by `+` and the adapter's if the run continued one
    teacher: tuple[str, str, str] | None = None  # its digest, its quantization, and `teacher.replies`


class RunSection(RunOutline):
    """The whole `run` section of config.yaml: what the run found out, as against what it was told."""

    format_version: int
    defaults_version: int  # of the default settings under which the run began
    recipe: str
    fingerprint: str  # a digest of `result`. Two commands with the same fingerprint describe the same run
    result: ResultDigests
    steps: int
    auto_settings: dict[str, str]  # the `train.*` keys that a rule chose, each with the reason
    derived: list[str] = []  # the names in `train` that the recipe worked out from the rows
    started_in: str  # the working folder, from which relative paths start
    data_fingerprint: str

    base_model: str  # a hub id or an absolute folder
    base_revision: str | None  # the commit, for a hub id
    base_digest: str
    added_token_ids: list[int]  # by this run or an earlier stage

    # What is needed to ask the model as it was trained.
    template_options: dict[str, Any]  # for the chat template
    template_digest: str | None  # of the chat template, if it is known
    classes: list[str]  # the replies, if they are a closed set
    reply_schema: str | None  # the JSON Schema of the replies, if they are objects. Text keeps the order of its keys
    system_prompt: str | None  # the system message that every row had, if there was one
    prompt_pieces: list[str]  # the text around the one field of `dataset.prompt`
    unparsed_prompt: str | None = None  # `dataset.prompt` itself, where its pieces are yet to be worked out
    longest_reply: int  # in tokens
    has_thoughts: bool  # whether any reply that was learnt had reasoning
    has_images: bool = False  # whether this run or an earlier stage learnt from images

    @property
    def recipe_command(self) -> str:
        """What names the recipe on a command line: its file, or the name of a built-in recipe."""
        return self.recipe_file or self.recipe


class RunRecord:
    """A run's config.yaml: the `run` section, and every setting as it was resolved.

    The `run` section is validated at once. Each section of settings is validated when it is first used, so that a
    command is not stopped by a section that it does not need. Both raise pydantic's `ValidationError`.
    """

    def __init__(self, stored: dict[str, Any]) -> None:
        self.run = RunSection.model_validate(stored["run"])
        self.stored = stored  # the whole file, for writing and comparing it

    @functools.cached_property
    def model(self) -> ModelConfig:
        return ModelConfig.model_validate(self.stored["model"])

    @functools.cached_property
    def dataset(self) -> DatasetConfig:
        return DatasetConfig.model_validate(self.stored["dataset"])

    @functools.cached_property
    def adapter(self) -> AdapterConfig:
        return AdapterConfig.model_validate(self.stored["adapter"])

    @functools.cached_property
    def quantization(self) -> QuantizationConfig:
        return QuantizationConfig.model_validate(self.stored["quantization"])

    @functools.cached_property
    def precision(self) -> Precision:
        return TypeAdapter(Precision).validate_python(self.stored["precision"])

    @property
    def train_settings(self) -> Mapping[str, Any]:
        """The `train.*` settings by name. Most of them are fields of the recipe's TRL config."""
        return self.stored["train"]

    @property
    def batch_size(self) -> int:
        return self.train_settings["batch_size"]

    @property
    def learning_rate(self) -> float:
        return self.train_settings["learning_rate"]

    @property
    def max_completion_length(self) -> int:
        """The most tokens of a reply that the run sampled in training, or 0 if it sampled none."""
        return self.train_settings.get("max_completion_length") or 0

    @property
    def own_plugins(self) -> dict[str, dict[str, Any]]:
        """The config entries of the plugins that do not come with Tunewright, by name."""
        return {name: entry for name, entry in self.stored["plugins"].items() if entry and not is_built_in(entry)}

    @property
    def rewards(self) -> list[str]:
        """The rewards that the run was trained towards, as the user named them."""
        return [str(reward) for reward in self.stored.get("rewards", ())]

    @property
    def teacher(self) -> TeacherConfig | None:
        """The `teacher.*` settings, if the run had a teacher."""
        if "teacher" not in self.stored:
            return None
        return TeacherConfig.model_validate(self.stored["teacher"])

    @property
    def teacher_digest(self) -> str | None:
        """The digest of the teacher's weights, if the run had a teacher."""
        if self.run.result.teacher is None:
            return None
        return self.run.result.teacher[0]

    @property
    def starting_adapter_digest(self) -> str | None:
        """The digest of the adapter that the run continued, if it continued one."""
        return self.run.result.model.partition("+")[2] or None

    @property
    def system_prompt(self) -> str | None:
        """The system message to ask the model with: the one that all rows had, or else `dataset.system_prompt`."""
        return self.run.system_prompt or self.stored["dataset"].get("system_prompt")

    @property
    def max_pixels(self) -> int | str:
        """`dataset.max_pixels`, which can be read without validating the rest of that section."""
        return self.stored["dataset"].get("max_pixels", "auto")

    def settings(self) -> dict[str, Any]:
        """Return a copy of everything but the `run` section, in the shape of a composed config."""
        return {name: copy.deepcopy(value) for name, value in self.stored.items() if name != "run"}

    def flat_settings(self) -> dict[str, Any]:
        """Return every setting by its dotted key, such as `train.seed`."""
        return flatten(self.settings())

    def fingerprinted(self) -> dict[str, Any]:
        """Return all of `run.result`: the digests and settings that the fingerprint is a digest of."""
        return self.stored["run"]["result"]

    def with_run_fields(self, **fields: Any) -> RunRecord:
        """Return a copy in which these fields of the `run` section are set."""
        return RunRecord(self.stored | {"run": self.stored["run"] | fields})

    def with_paths(self, locate: Callable[[str], str]) -> RunRecord:
        """Return a copy in which each setting that may name a file or a folder is replaced by `locate(path)`."""
        stored = copy.deepcopy(self.stored)
        for section, key in _PATH_SETTINGS:
            path = stored.get(section, {}).get(key)
            if isinstance(path, str):
                stored[section][key] = locate(path)

        for index, reward in enumerate(stored.get("rewards", ())):
            file = reward_file(reward)
            if file:
                stored["rewards"][index] = locate(file) + reward.removeprefix(file)

        sources = stored["dataset"]["mix"]
        for index, source in enumerate(sources):
            if isinstance(source, dict):
                sources[index] = source | {"path": locate(source["path"])}
            else:
                sources[index] = locate(source)
        return RunRecord(stored)

    def with_model_names(self, locate: Callable[[str, str], str]) -> RunRecord:
        """Return a copy in which each model that the run began or learnt from is named by `locate(name, digest)`."""
        stored = copy.deepcopy(self.stored)
        if self.teacher_digest:
            stored["teacher"]["name"] = locate(stored["teacher"]["name"], self.teacher_digest)
        stored["model"]["name"] = locate(stored["model"]["name"], self.run.result.model)
        stored["run"]["base_model"] = locate(self.run.base_model, self.run.base_digest)
        return RunRecord(stored)


def main_figure_of(settings: Mapping[str, Any]) -> MainFigure:
    """Return the figure by which a run with these stored settings is judged."""
    return REWARD if settings.get("rewards") else LOSS


def risky_settings(settings: Mapping[str, Any]) -> list[str]:
    """Describe each setting, apart from plugins, that runs code or sends data away. Sections may be missing."""
    risks = []
    for (section, key), harmless in _HARMLESS_VALUES.items():
        value = settings.get(section, {}).get(key)
        if value is not None and value not in harmless:
            risks.append(f"{section}.{key}={value}")
    for reward in settings.get("rewards", ()):
        if reward_file(reward):
            risks.append(f"the reward {reward}")
    return risks


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of nested dictionaries by their dotted keys."""
    leaves: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            leaves.update(flatten(value, f"{prefix}{key}."))
        else:
            leaves[f"{prefix}{key}"] = value
    return leaves


class DataCounts(Stored):
    """What became of the rows that were read. Both audit.json and summary.json have these counts."""

    format: str
    rows_read: int
    train_rows: int  # this and the next count sequences
    held_out_rows: int
    dropped: dict[str, int] = {}  # by reason
    truncated: int = 0
    control_tokens: dict[str, int] = {}  # for each control token, the number of rows whose text spells it
    unused_columns: list[str] = []


class SummaryCounts(DataCounts):
    """The `data` section of summary.json."""

    rows_kept: int = 0


class RankMemory(Stored):
    """The memory that one rank used."""

    rank: int
    peak_memory_gib: float
    memory_gib: dict[str, dict[str, float]] = {}  # by device, and then by stage


class FastPathParts(Stored):
    """Which parts of the fast path a run used."""

    on: list[str]
    off: dict[str, str]  # each other part, with the reason


class RunVerdict(Stored):
    """How training went, in words for the user. The fields are written in this order."""

    kind: str  # such as `learnt` or `overfitted`
    text: str
    failed: bool  # whether the run ended far worse than it began
    margins_near_zero: bool = False  # whether a preference run's margins are too small for its accuracy to count
    next: str  # the command to try next
    notes: list[str] = []


class Accuracy(Stored):
    """The share of held-out rows whose greedy reply is the reference, for the first weights and those in model/."""

    before: float
    after: float
    rows: int


class Advice(Stored):
    """Something to try, with the command that does it."""

    text: str
    command: str


class Worth(Stored):
    """Whether tuning beat the best baseline. Both a summary and an evaluation may have this."""

    figure: str  # by which they were compared, such as `accuracy`
    best: str  # `commonest`, `tfidf` or `few_shot`, or `base` for the base model as it is
    verdict: Literal["better", "worse", "within noise"]
    lacks_rows: bool  # whether the rows are too few to tell
    text: str
    notes: list[str] = []
    advice: list[Advice] = []


def _number_or_none(score: Any) -> float | None:
    """Return a score if it is a number. A plugin may have logged anything."""
    return score if isinstance(score, int | float) else None


# Held-out scores by name. A score that was not finite is None.
Scores = dict[str, Annotated[float | None, BeforeValidator(_number_or_none)]]


class Summary(Stored):
    """A run's summary.json. docs/runs.md describes each field for users."""

    status: str  # `finished`, `interrupted` or `failed`
    error: str | None = None  # of a run that failed
    output_dir: str | None = None
    world_size: int = 1
    steps: int = 0  # as far as the run came
    data: SummaryCounts | None = None

    train_loss: float | None = None  # the mean over all steps
    eval_before: Scores | None = None  # of the first weights. None without held-out rows
    eval_after: Scores | None = None  # of the weights in model/
    drift: float | None  # from the starting model on general prompts, in nats a token
    verdict: RunVerdict | None
    accuracy: Accuracy | None = None  # where replies are right or wrong
    worth: Worth | None = None  # where they are labels

    model_step: int | None  # whose weights model/ holds, if that is known
    model_chosen_by: str | None  # the score that chose that step, unless it is the last
    best_step: int | None  # a kept step that scored better than the last

    tokens_per_second: float | None = None
    predicted_peak_memory_gib: float | None = None
    ranks: list[RankMemory] = []
    fast_path: FastPathParts | None
    quantized_experts: bool  # whether a mixture's experts were in NF4

    # The file's own content, with nothing migrated. `recipes.train` returns this.
    stored: dict[str, Any] = Field(repr=False)

    @property
    def failure(self) -> str | None:
        """The verdict's words if the run ended far worse than it began, and otherwise None."""
        if self.verdict and self.verdict.failed:
            return self.verdict.text
        return None

    @property
    def margins_near_zero(self) -> bool:
        return self.verdict is not None and self.verdict.margins_near_zero

    @property
    def step_of_model(self) -> int:
        """The step whose weights model/ holds. That is the last step unless the summary names another."""
        return self.model_step or self.steps

    @property
    def chooser_of_model(self) -> str:
        """Words for what chose the weights in model/, where those are not the last."""
        return self.model_chosen_by or "held-out rows"

    @property
    def train_rows(self) -> int:
        return self.data.train_rows if self.data else 0

    @property
    def held_out_rows(self) -> int:
        return self.data.held_out_rows if self.data else 0

    def score_before(self, name: str) -> float | None:
        """Return a held-out score of the first weights, if it was measured and finite."""
        return (self.eval_before or {}).get(name)

    def score_after(self, name: str) -> float | None:
        """Return a held-out score of the weights in model/, if it was measured and finite."""
        return (self.eval_after or {}).get(name)
