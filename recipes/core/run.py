"""Everything that is decided before the ranks start. Each rank gets one `Run`, and hands it to the plugins."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypedDict, TypeVar

from recipes.core.config import Config, Layout, Precision, Quantization
from recipes.core.plugin import Plugin

if TYPE_CHECKING:
    from datasets import Dataset
    from transformers import PreTrainedTokenizerBase, Trainer

    from recipes.core.folders.prompts import Prompts

T = TypeVar("T")
DeviceKind = Literal["cpu", "cuda", "mps"]
SHARDED = ("fsdp", "zero2", "zero3")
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


@dataclass
class PassLimit:
    """How much one rank takes in one forward and backward pass. A row that is longer gets a pass of its own."""

    tokens: int | None = None
    rows: int | None = None
    # Which tokens count: padding too, or the rows' own, or those with a pair's prompt once.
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
    beside_layers: int = 0  # the activations and buffers that no recomputing would spare

    @property
    def tensors(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.buffers

    @property
    def total(self) -> int:
        return self.tensors + self.runtime


@dataclass(frozen=True)
class Plan:
    """How the run is computed."""

    placement: Placement
    parallel: Choice[Layout]
    precision: Choice[Precision]
    quantization: Choice[Quantization]
    pass_limit: PassLimit
    offload: bool = False
    layout_is_asked: bool = True
    local_ranks: int = 1  # on this node
    machine: Any = None  # as it was before this run took any memory
    # Known once the model's shape and the rows are.
    memory: Choice[Memory | None] = Choice(None, "not estimated yet")
    heaviest_rows: tuple[int, ...] = ()  # the run's heaviest step, with its longest row among them

    @property
    def uses_deepspeed(self) -> bool:
        return self.parallel.value in ("zero2", "zero3")

    @property
    def needs_group(self) -> bool:
        return self.parallel.value not in ("single", "split")


@dataclass(frozen=True)
class BaseModel:
    """The model that training starts from."""

    name: str  # a hub id or an absolute folder, as `from_pretrained` takes it
    revision: str | None  # the commit, for a hub id
    digest: str  # tells this model's weights from others'
    # Settings from config.json that planning and data preparation need.
    model_type: str = ""
    max_positions: int | None = None
    rope_changes_after: int | None = None  # tokens, in the longest row of a pass
    has_router: bool = False
    vocabulary_size: int | None = None
    stop_token_ids: tuple[int, ...] = ()
    # An earlier run's adapter, which this run continues. Its folder has the tokenizer too.
    adapter: Path | None = None
    adapter_token_ids: tuple[int, ...] = ()  # those that its run, or one before that, added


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
class PreparedData:
    """Tokenized rows: `input_ids` and `labels` for SFT; `prompt_ids`, `chosen_ids` and `rejected_ids` for DPO."""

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
    prompts: Prompts
    revision: str | None = None  # the commit, of a hub dataset
    added_token_ids: tuple[int, ...] = ()  # their embeddings are trained, even under an adapter
    template_options: Mapping[str, Any] = field(default_factory=dict)  # what the template needs at inference too
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Recipe:
    """A way of training: its config file, the rows it takes, and the function that each rank runs."""

    name: str
    takes_pairs: bool
    config_class: str  # the name of TRL's config class
    build_trainer: Callable[[Run], Trainer]
    check: Callable[[Config], Iterable[str]] = lambda config: ()
    warn: Callable[[Config], Iterable[str]] = lambda config: ()


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    config: Config
    plan: Plan
    model: BaseModel
    data: PreparedData
    plugins: Mapping[str, Plugin] = field(repr=False)
    folder: Path
    folder_is_shared: bool = True  # if not, each node has a run folder of its own

    @property
    def steps(self) -> int:
        return self.config.steps(len(self.data.train))


Scores = dict[str, float]
Summary = dict[str, Any]


@dataclass(frozen=True)
class RankReport:
    rank: int
    device: str
    device_map: dict[str, int | str]
    peak_memory_gib: float
    memory_gib: dict[str, dict[str, float]]  # for each of its devices, at each stage


class FastPathReport(TypedDict):
    on: list[str]
    off: dict[str, str]  # each other part, and why


class FastPathInUse(Protocol):
    """What the speed plugin sets `trainer.fast_path` to."""

    def report(self) -> FastPathReport: ...


@dataclass(frozen=True)
class Outcome:
    """What training gave. A run that stopped early has only its steps."""

    steps: int
    train_loss: float | None = None
    eval_before: Scores | None = None
    eval_after: Scores | None = None
    tokens_per_second: float | None = None
    fast_path: FastPathReport | None = None
    ranks: tuple[RankReport, ...] = ()
