"""Everything that is decided before the ranks start. Each rank gets one `Run`, and hands it to the plugins."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Protocol, Self, TypedDict, TypeVar

from recipes.core.config import Config, Precision
from recipes.core.defaults import DefaultRules
from recipes.core.figures import Obstacle
from recipes.core.layout import ParallelLayout
from recipes.core.quantizer import Quantizer
from recipes.core.rows import Row, RowKind, Scored

if TYPE_CHECKING:
    from datasets import Dataset
    from transformers import PreTrainedTokenizerBase, Trainer

T = TypeVar("T")
DeviceKind = Literal["cpu", "cuda", "mps"]
GIB = 2**30
PAIR_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
NO_LOSS = -100  # the label of a token that is not trained on


@dataclass(frozen=True)
class Choice(Generic[T]):
    """A decision, with the reason to show for it."""

    value: T
    reason: str


@dataclass(frozen=True)
class Placement:
    """The devices of a run."""

    kind: DeviceKind
    world_size: int
    label: str
    reason: str
    # What CUDA_VISIBLE_DEVICES must be, in the order of the local ranks.
    gpus: tuple[str, ...] = ()
    # Under `split`, the number of devices that the one rank has.
    stages: int = 1
    warnings: tuple[str, ...] = ()


@dataclass
class MicroBatchLimit:
    """How much one rank takes in one micro-batch. A row that is longer gets one of its own."""

    tokens: int | None = None
    rows: int | None = None
    # Which tokens count. "padded": padding too. "flat": only the rows' own. "shared": and a pair's prompt only once.
    form: Literal["padded", "flat", "shared"] = "padded"


@dataclass(frozen=True)
class Memory:
    """What the fullest device is expected to hold at its peak, in bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int  # the head's tiles, unpacked and gathered weights, and what ranks send each other
    runtime: int  # what no tensor accounts for: the CUDA context or the Python process, and the allocator's fragments
    recomputed_layers: int = 0
    on_host: int = 0  # what is offloaded
    checkpoint: int = 0  # on disk
    beside_layers: int = 0  # the activations and buffers that no activation checkpointing would spare
    for_sampling: int = 0  # on a GPU, what the replies that are sampled at once may take

    @property
    def tensors(self) -> int:
        """The bytes of all tensors on the device, which is all but the runtime's."""
        return self.weights + self.gradients + self.optimizer + self.activations + self.buffers

    @property
    def total(self) -> int:
        return self.tensors + self.runtime


@dataclass(frozen=True)
class Plan:
    """How the run is computed."""

    placement: Placement
    parallel: Choice[str]
    precision: Choice[Precision]
    quantization: Choice[str]
    micro_batch_limit: MicroBatchLimit
    # What `parallel` and `quantization` name.
    layout: ParallelLayout
    quantizer: Quantizer = field(default_factory=Quantizer)
    offload: bool = False
    layout_is_asked: bool = True  # the user named the layout, so the planner may not choose another
    local_ranks: int = 1  # on this node
    machine: Any = None  # as it was before this run took any memory
    # Known once the model's shape and the rows are.
    memory: Choice[Memory | None] = Choice(None, "not estimated yet")
    heaviest_rows: tuple[int, ...] = ()  # the run's heaviest step, with its longest row among them
    context: int = 1  # the ranks, next to each other, that share each row
    replicas: int = 1  # of a sharded model
    tiles_mlp: bool = False

    @property
    def gpus_with_own_memory(self) -> list[Any]:
        """The run's GPUs, without any that shares the host's memory and so reports none of its own."""
        return [gpu for gpu in self.machine.gpus if gpu.uuid in self.placement.gpus and gpu.total_bytes]

    @property
    def data_ranks(self) -> int:
        """The number of ranks among which a step's rows are dealt. Those that share each row count as one."""
        return self.placement.world_size // self.context


@dataclass(frozen=True)
class BaseModel:
    """The model that training starts from."""

    name: str  # a hub id or an absolute folder, as `from_pretrained` takes it
    revision: str | None  # the commit, for a hub id
    digest: str  # tells this model's weights from others'
    # Settings from config.json that planning and data preparation need.
    model_type: str = ""
    max_positions: int | None = None
    rope_changes_after: int | None = None  # tokens, in the longest row of a micro-batch
    has_router: bool = False
    vocabulary_size: int | None = None
    stop_token_ids: tuple[int, ...] = ()
    # An earlier run's adapter, which this run continues. Its folder may have the tokenizer too.
    adapter: Path | None = None
    adapter_token_ids: tuple[int, ...] = ()  # those that its run, or one before that, added
    resized_to: int | None = None  # the rows of the embeddings, if someone else's adapter has changed their number
    # A run that the first release began goes on as that loaded it: by AutoModelForCausalLM, with nothing left out.
    keeps_towers: bool = False
    # Its vision tower and projector. "frozen" keeps them beside the model, and "attached" makes them a part of it.
    vision: Literal["dropped", "frozen", "attached"] = "dropped"
    hidden_size: int | None = None


@dataclass(frozen=True)
class DataAudit:
    """What became of the rows that were read."""

    format: str
    rows_read: int
    rows_kept: int
    dropped: dict[str, int]
    truncated: int
    control_tokens: dict[str, int] = field(default_factory=dict)  # the number of rows whose text spells each
    unused_columns: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Origins:
    """For each sequence, before any are packed, an `origin` such as "rows.csv, line 3"."""

    train: Dataset
    held_out: Dataset


@dataclass(frozen=True)
class PreparedData:
    """Tokenized rows: completions have `input_ids` and `labels`, and pairs the `PAIR_COLUMNS`."""

    name: str  # for the run's folder
    described: str
    train: Dataset
    held_out: Dataset | None
    tokenizer: PreTrainedTokenizerBase
    stop_token_id: int
    max_length: int
    audit: DataAudit
    digest: str
    in_file_order: Dataset  # every sequence or pair before any is held out, repeated or packed
    lengths: dict[int, int]  # the number of rows of each length, before any is cut
    revision: str | None = None  # the commit, of a hub dataset
    added_token_ids: tuple[int, ...] = ()  # their embeddings are trained, even under an adapter
    template_options: Mapping[str, Any] = field(default_factory=dict)  # what the template needs at inference too
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    prompts: Any = None  # the digests that the run's folder keeps of them
    origins: Origins | None = None
    classes: tuple[str, ...] = ()  # the replies, if they are a closed set
    system_prompt: str | None = None  # the one that every row has, if there is one
    # The text around the field of `dataset.prompt`, if that has one field and all rows are built with it.
    prompt_pieces: tuple[str, ...] = ()
    longest_reply: int = 0  # in tokens
    has_thoughts: bool = False  # whether any reply that is learnt has one
    # General chats, as `input_ids` and `labels`: those that drift is measured on, and those of `train.retain`.
    drift_rows: Sequence[Row] = ()
    retained_rows: Sequence[Row] = ()
    vision: Any = None  # a `recipes.images.vision.Vision`, if any row has an image
    has_exact_replies: bool = False  # they are right or wrong, as labels and fields are, rather than free text
    reply_schema: Mapping[str, Any] | None = None  # the JSON Schema of the replies, if they are all objects

    @property
    def is_packed(self) -> bool:
        """Whether several rows have been joined into each training sequence."""
        return "seq_lengths" in self.train.column_names

    def with_note(self, note: str) -> PreparedData:
        """Return a copy with one more note for the opening panel."""
        return replace(self, notes=(*self.notes, note))

    def with_warnings(self, warnings: Iterable[str]) -> PreparedData:
        """Return a copy with these warnings after its own."""
        return replace(self, warnings=(*self.warnings, *warnings))


@dataclass(frozen=True)
class MemoryNeeds:
    """What a recipe holds beside the model and its activations."""

    reference: bool = False  # a frozen copy of the weights that it trains, as they began
    logits: bool = False  # a whole vocabulary's for each token, which TRL's fused head would spare
    # Where it trains on replies that it samples: how many to each row, and their most tokens.
    samples: int = 1
    sampled_tokens: int = 0
    engine_share: float = 0  # of each GPU, which an engine such as vLLM takes to sample them


class Component(ABC):
    """Something that a method trains with beside the model and the rows, such as a teacher or rewards.

    A recipe takes one by listing its `key` in `own_keys`. The components are in `recipes.methods`, and shared code
    knows them only by these methods.
    """

    key: ClassVar[str]  # its section of the config
    has_downloads: ClassVar[bool] = False  # whether that section decides what `download` must fetch

    @classmethod
    @abstractmethod
    def is_named_in(cls, config: Config) -> bool:
        """Return whether the config asks for this component."""

    @classmethod
    def problems(cls, config: Config) -> Iterable[str]:
        """Return what is wrong with its settings, each problem with its fix. Runs before anything is downloaded."""
        return ()

    @classmethod
    def settle_config(cls, config: Config, find_model: Callable[[], BaseModel]) -> Config:
        """Return the config with any settings that the component decides before the rows are prepared."""
        return config

    @classmethod
    def check_rows(cls, config: Config, data: PreparedData) -> Iterable[str]:
        """Return warnings about the prepared rows, or raise `UserError` if the component cannot work with them."""
        return ()

    @classmethod
    @abstractmethod
    def find(cls, config: Config, plugins: Iterable[Any] = ()) -> Self:
        """Return the component that the config names, without downloading weights, or raise `UserError`."""

    def check_models(self, config: Config, data: PreparedData) -> Iterable[str]:
        """Return warnings about its `models`, or raise `UserError` if they cannot read the rows' tokens."""
        return ()

    @property
    def models(self) -> tuple[BaseModel, ...]:
        """The frozen models that each rank holds for it, whose weights must be downloaded too."""
        return ()

    def with_models(self, change: Callable[[BaseModel], BaseModel]) -> Self:
        """Return the component with each of its `models` replaced by `change(model)`."""
        return self

    def model_bytes(self, config: Config) -> Callable[[int], float]:
        """Return a function from the bytes of an unquantized number to the bytes of its `models` on a device."""
        return lambda itemsize: 0

    @abstractmethod
    def identity(self) -> Any:
        """Return JSON values that change whenever the component would lead to another trained model."""

    def pinned_settings(self) -> Mapping[str, Any]:
        """Return the settings of its section that config.yaml records as they were resolved, such as a commit."""
        return {}

    def obstacle(self, run: Run, log: Sequence[Mapping[str, Any]]) -> Obstacle | None:
        """Return what kept a run from learning by this component, if the run's training log shows something."""
        return None

    @abstractmethod
    def panel_line(self) -> tuple[str, str]:
        """Return its value in the opening panel, and a note beside that, which may be empty."""


# Takes `train.*`, and a row's sequences as a model and as the starting model scored them.
ScoreRow = Callable[[Mapping[str, Any], Sequence[Scored], Sequence[Scored]], Mapping[str, float]]


@dataclass(frozen=True)
class Recipe:
    """A way of training. All that differs between two is here, so nothing else asks which is running."""

    name: str
    _: KW_ONLY
    rows: RowKind
    config_class: str | type  # the name of one of TRL's, or a subclass of one
    build_trainer: Callable[[Run], Trainer]  # in each rank
    check: Callable[[Config], Iterable[str]] = lambda config: ()
    warn: Callable[[Config], Iterable[str]] = lambda config: ()
    defaults: str | Mapping[str, Any] = field(default_factory=dict)  # config keys, or the name of a file in conf/
    default_rules: DefaultRules = field(default_factory=DefaultRules)  # for the rate, the batch and the epochs
    choices: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the values that a `train.*` key may have
    # What the trainer's loss is a mean over. If it is left out, it is filled in with what is usual for the rows.
    averages_over: Literal["tokens", "rows"] | None = None
    memory: Callable[[Config, Plan], MemoryNeeds] = lambda config, plan: MemoryNeeds()
    # A row's `loss`, and perhaps its `reward_margin`, for `evaluate`. Without it, the loss is that of the tokens.
    score: ScoreRow | None = None
    ranked_by: Literal["loss", "reward_accuracy"] = "loss"  # the held-out score that compares a sweep's jobs
    next_step: tuple[str, str] | None = None  # a recipe that usually follows, and the words that offer it
    own_keys: Sequence[str] = ()  # that other recipes refuse: "teacher", "rewards", "train.max_completion_length"
    arguments: Callable[[Config], Mapping[str, Any]] = lambda config: {}  # for its config class, where they follow
    # Settles what depends on the rows or the model, once they are known. It may refuse them.
    settle: Callable[[Config, BaseModel, PreparedData], tuple[Config, PreparedData]] | None = None
    for_sample: Sequence[str] = ()  # overrides that go with its bundled sample
    without: Mapping[str, str] = field(default_factory=dict)  # parts of the fast path that cannot serve it, and why
    takes_images: bool = False  # its trainer hands the model all that a batch has, as TRL's for SFT and DPO do
    file: Path | None = None  # filled in for a recipe that does not come with Tunewright

    def __post_init__(self) -> None:
        if self.averages_over is None and isinstance(self.rows, RowKind):
            object.__setattr__(self, "averages_over", self.rows.usually_averages_over)

    @property
    def command(self) -> str:
        """The word that names the recipe on a command line: its file, or the name of a built-in recipe."""
        return str(self.file or self.name)


@dataclass(frozen=True)
class Run:
    """One run as every rank gets it, with all that was decided beforehand."""

    recipe: Recipe
    config: Config
    plan: Plan
    model: BaseModel
    data: PreparedData
    plugins: Mapping[str, Any] = field(repr=False)  # each a `Plugin`, whose hooks take this
    folder: Path
    folder_is_shared: bool = True  # if not, each node has a run folder of its own
    components: tuple[Component, ...] = ()

    @property
    def steps(self) -> int:
        return self.config.steps(len(self.data.train))

    @property
    def steps_per_epoch(self) -> int:
        return self.config.steps_per_epoch(len(self.data.train))


Scores = dict[str, float]


@dataclass(frozen=True)
class RankReport:
    """Where one rank had its weights, and how much memory it took."""

    rank: int
    device: str
    device_map: dict[str, int | str]
    peak_memory_gib: float
    memory_gib: dict[str, dict[str, float]]  # for each of its devices, at each stage


class FastPathReport(TypedDict):
    """The parts of the fast path that a run used."""

    on: list[str]
    off: dict[str, str]  # each other part, and why


class FastPathInUse(Protocol):
    """What the speed plugin sets `trainer.fast_path` to."""

    def report(self) -> FastPathReport:
        """Return the parts that are on, and why each other one is off."""


@dataclass(frozen=True)
class Outcome:
    """What training gave. A run that stopped early has only its steps."""

    steps: int
    train_loss: float | None = None
    eval_before: Scores | None = None
    eval_after: Scores | None = None
    tokens_per_second: float | None = None
    ranks: tuple[RankReport, ...] = ()
    fast_path: FastPathReport | None = None
    quantized_experts: bool = False
    model_step: int | None = None  # whose weights model/ holds
    drift: float | None = None
