"""Every preset in conf/: models shrunk from their shapes, and invented rows in the datasets' real layouts."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import datasets
import pytest
import torch
import yaml
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from recipes.config.compose import compose
from recipes.config.presets import CONF
from recipes.data.readers.selection import SAMPLE_FOLDER
from recipes.data.tokenize.template import find_template
from recipes.plan import plan
from recipes.preview import preview
from tests.support.runs import PLAIN_SGD, train_here
from tests.support.tiny import EXAMPLES, make_tokenizer, write_rows

pytestmark = pytest.mark.quick
DOCS = Path(__file__).parents[2] / "docs" / "presets.md"


def presets(group):
    return sorted(file.stem for file in (CONF / group).glob("*.yaml"))


@dataclass(frozen=True)
class Published:
    parameters: int
    template: str | None = None  # TRL's copy of it; base models have none
    controls: tuple[str, ...] = ()  # the first one ends a reply
    quantization: str = "none"


LLAMA3 = ("<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>")
MODELS = {
    "smollm2_135m": Published(134_515_008, "smollm2", ("<|im_end|>",)),
    "gpt_neo_2_7b": Published(2_651_307_520),
    "llama2_7b": Published(6_738_415_616, quantization="nf4"),
    "llama3_1_8b": Published(8_030_261_248),
    "llama3_1_70b": Published(70_553_706_496, quantization="nf4"),
    "llama3_2_1b": Published(1_235_814_400, "llama3_2", LLAMA3),
    "qwen3_0_6b": Published(596_049_920, "qwen3", ("<|im_end|>",)),
    "qwen3_8b": Published(8_190_735_360, "qwen3", ("<|im_end|>",)),
    "qwen3_30b_a3b": Published(30_532_122_624, "qwen3", ("<|im_end|>",)),
    "mistral_7b": Published(7_248_023_552, "mistral", ("</s>", "[INST]", "[/INST]")),  # TRL has only v0.2's
    "gemma3_1b": Published(999_885_952, "gemma3", ("<end_of_turn>", "<start_of_turn>")),
    "phi4_mini": Published(3_836_021_760, "phi4_mini", ("<|end|>", "<|user|>", "<|assistant|>", "<|system|>")),
}
# Their tiny models are those of tests.support.families.
QWEN = ("<|im_end|>",)
RECENT = {
    "smolvlm_256m": Published(256_484_928, "smolvlm", ("<end_of_utterance>",)),
    "qwen3_5_9b": Published(9_409_813_744, "qwen3_5_think", QWEN),
    "qwen3_5_35b_a3b": Published(35_107_181_936, "qwen3_5_think", QWEN),
    "qwen3_vl_8b": Published(8_767_123_696, "qwen3_vl", QWEN),
    "gemma3_4b": Published(4_300_079_472, "gemma3", ("<end_of_turn>", "<start_of_turn>")),
    "gemma4_e4b": Published(7_941_100_832, "gemma4_v5", ("<turn|>", "<|turn>")),
    "mistral_small3_2_24b": Published(24_011_361_280),
    "llama4_scout": Published(108_641_793_536),
    "gpt_oss_20b": Published(20_914_757_184, "gptoss", ("<|return|>", "<|end|>", "<|start|>", "<|message|>")),
    "glm4_5_air": Published(106_852_245_504, "glm4moe", ("<|user|>", "<|assistant|>")),
    "lfm2_1_2b": Published(1_170_340_608, "lfm2_v2", QWEN),
    "granite4_h_tiny": Published(6_939_037_248),
    "nemotron3_nano_30b_a3b": Published(31_577_937_344, "nemotron_3_nano", QWEN),
}
# What a shape has of these is replaced. Its type, tied embeddings and share of rotated dimensions stay.
SMALL = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "sliding_window": 8,
    "num_layers": 2,
    "num_heads": 4,
    "attention_types": [[["global", "local"], 1]],
}


def shrunk(preset):
    """The overrides that put a tiny model in the place of the preset's."""
    shape = yaml.safe_load((CONF / "model" / f"{preset}.yaml").read_text())["shape"]
    shape = {key: value and SMALL.get(key, value) for key, value in shape.items() if key != "name"}
    if shape["model_type"] == "gemma3_text":  # only every sixth layer sees the whole row
        shape["layer_types"] = ["sliding_attention", "full_attention"]
    published = MODELS[preset]
    tokenizer = make_tokenizer(published.template and find_template(published.template).read_text(), published.controls)
    stops = tokenizer.convert_tokens_to_ids(["</s>", *published.controls[:1]])
    config = AutoConfig.for_model(**shape, initializer_range=0.1, bos_token_id=0, eos_token_id=stops, pad_token_id=None)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained("tiny")
    tokenizer.save_pretrained("tiny")
    return [f"model={preset}", "model.name=tiny"]


def previewed(*overrides, recipe="sft"):
    return preview({"recipe": recipe, "show": "99", "json": "true"}, list(overrides))


def planned(*overrides):
    return plan({"recipe": "sft", "json": "true"}, [*overrides, "hardware=h100"])


@torch.no_grad()
def plain_loss(model, rows):
    total = count = 0
    for row in rows:
        logits, labels = model(torch.tensor([row["input_ids"]])).logits[0, :-1], torch.tensor(row["labels"][1:])
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        count += (labels != -100).sum().item()
    return total / count


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("preset", presets("model"))
def test_a_shape_has_the_published_number_of_parameters(preset):
    report, published = planned(f"model={preset}"), (MODELS | RECENT)[preset]
    assert (report["parameters"], report["quantization"]) == (published.parameters, published.quantization)
    assert f"| `{preset}` | `{report['model']}` | {published.parameters:,} |" in DOCS.read_text()


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("preset", [name for name, published in RECENT.items() if published.template])
def test_a_recent_familys_own_template_teaches_the_reply_and_its_end(preset, tiny_model):
    published, file = RECENT[preset], write_rows(Path("rows.jsonl"), EXAMPLES[:4])
    make_tokenizer(find_template(published.template).read_text(), published.controls).save_pretrained("tiny")
    config = AutoConfig.from_pretrained(tiny_model)
    config.eos_token_id = AutoTokenizer.from_pretrained("tiny").convert_tokens_to_ids(["</s>", published.controls[0]])
    config.save_pretrained("tiny")
    rows = previewed(f"model={preset}", "model.name=tiny", f"dataset.path={file}", "dataset.eval_fraction=0")["rows"]
    for row, example in zip(rows, EXAMPLES[:4], strict=True):
        assert row["trained"].rstrip().endswith(example["completion"] + published.controls[0])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("preset", MODELS)
def test_a_model_preset_trains_on_a_tiny_model_of_its_architecture(preset):
    published, file = MODELS[preset], write_rows(Path("rows.jsonl"), EXAMPLES[:4])
    run = [*shrunk(preset), f"dataset.path={file}", "dataset.eval_fraction=0", "train.max_steps=2", *PLAIN_SGD]
    rows = previewed(*run)["rows"]
    end = published.controls[0] if published.controls else "</s>"
    assert [row["trained"].strip() for row in rows] == [row["completion"] + end for row in EXAMPLES[:4]]

    result = train_here("sft", *run, "+train.router_aux_loss_coef=0")

    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(
        "tiny", quantization_config=nf4 if published.quantization == "nf4" else None
    ).train()  # in evaluation, bitsandbytes may take a bf16 kernel
    first, second = result.losses
    assert first == pytest.approx(plain_loss(model, rows), abs=1e-4)
    assert plain_loss(PeftModel.from_pretrained(model, result.folder / "model").train(), rows) < second < first
    assert all(weight.any() for weight in result.weights.values())  # half of them began at zero


def test_a_mixture_in_nf4_fits_24_gb_once_its_experts_have_no_adapter():
    run = {"recipe": "sft", "json": "true"}, ["model=qwen3_30b_a3b", "quantization=nf4", "hardware=rtx4090"]
    report = plan(*run)
    assert not report["fits"]
    assert "'adapter.target_modules=[q_proj,k_proj,v_proj,o_proj]'" in report["suggestions"]
    report = plan(run[0], [*run[1], "adapter.target_modules=[q_proj,k_proj,v_proj,o_proj]"])
    assert report["fits"]
    assert report["memory_gib"]["weights"] * 2**30 < 0.3 * 2 * report["parameters"]


def test_a_system_prompt_survives_a_template_that_writes_it_only_while_it_waits():
    """Mistral v0.3's puts it into the last message, and only if that is the user's."""
    Path("late.jinja").write_text(
        "<s>{% for said in messages[1:] if messages[0].role == 'system' %}{% if said.role == 'user' %}"
        "[INST] {{ messages[0].content + '\n\n' if loop.last }}{{ said.content }}[/INST]"
        "{% else %} {{ said.content }}</s>{% endif %}{% else %}"
        "{% for said in messages %}{{ said.content }}{{ '</s>' if said.role == 'assistant' }}{% endfor %}{% endfor %}"
    )
    file = write_rows(Path("rows.jsonl"), [{"system": "Rhyme.", "messages": chat("Q1", "A1", "Q2", "A2")}])
    rows = previewed(*shrunk("mistral_7b"), "model.chat_template=late.jinja", f"dataset.path={file}")["rows"]
    assert [(row["text"], row["trained"]) for row in rows] == [
        ("<s>[INST] Rhyme.\n\nQ1[/INST] A1</s>", " A1</s>"),
        ("<s>[INST] Q1[/INST] A1</s>[INST] Rhyme.\n\nQ2[/INST] A2</s>", " A2</s>"),
    ]


def chat(*contents):
    return [{"content": text, "role": ("user", "assistant")[turn % 2]} for turn, text in enumerate(contents)]


def dolly(tag):
    return [
        {"instruction": "Who sang?", "context": "The wren sang.", "response": f"{tag} wren", "category": "closed_qa"},
        {"instruction": "Name a fish.", "context": "", "response": f"{tag} carp", "category": "open_qa"},
    ]


def alpaca(tag):
    return [
        {"instruction": row["instruction"], "input": row["context"], "output": row["response"], "text": "### All of it"}
        for row in dolly(tag)
    ]


def gsm8k(tag):
    return [{"question": "Two and two?", "answer": f"{tag} 2+2=<<2+2=4>>4\n#### 4"}]


def ultrachat(tag):
    return [{"prompt": "A fish?", "prompt_id": "0a", "messages": chat("A fish?", f"{tag} carp", "More?", f"{tag} eel")}]


def ultrafeedback(tag):
    chosen, rejected = chat("A fish?", f"{tag} carp"), chat("A fish?", f"{tag} wren")
    sides = {"chosen": chosen, "rejected": rejected, "messages": chosen, "score_chosen": 8.0, "score_rejected": 2.0}
    return [{"prompt": "A fish?", "prompt_id": "0a", **sides}]


def stack_exchange(tag):
    about = {"qid": 1, "question": "A fish?", "date": "2020/01/01", "metadata": ["https://example.com"]}
    return [about | {"response_j": f"{tag} carp", "response_k": f"{tag} wren"}]


def of_splits(*splits):
    return {f"data/{split}-00000-of-00001.parquet": split for split in splits}


@dataclass(frozen=True)
class Repository:
    name: str
    make_rows: Callable[[str], list[dict]]
    files: dict[str, str]  # each file's rows carry its tag, so that a wrong split or folder shows
    format: str
    chats: list[list[str]]  # what the preset should read: questions and replies in turn
    rejected: str | None = None
    configs: dict[str, list[str]] | None = None  # the card's: each subset's files, which are named after their splits

    def write(self, root):
        folder = root / self.name
        for name, tag in self.files.items():
            rows = datasets.Dataset.from_list(self.make_rows(tag))
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (rows.to_json if name.endswith(".jsonl") else rows.to_parquet)(folder / name)
        configs = [
            {"config_name": subset, "data_files": [{"split": Path(at).name, "path": f"{at}-*"} for at in stems]}
            for subset, stems in (self.configs or {}).items()
        ]
        (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n" if configs else "Rows")
        return folder


INSTRUCTIONS = [["Who sang?\n\nThe wren sang.", "train wren"], ["Name a fish.", "train carp"]]
CHAT_SPLITS = ("train_sft", "test_sft", "train_gen", "test_gen")
FEEDBACK_SPLITS = ("train_prefs", "train_sft", "test_prefs", "test_sft", "train_gen", "test_gen")
MATH_FILES = {subset: [f"{subset}/train", f"{subset}/test"] for subset in ("main", "socratic")}
DATASETS = {
    "dolly": Repository(
        "databricks/databricks-dolly-15k", dolly, {"databricks-dolly-15k.jsonl": "train"}, "dolly", INSTRUCTIONS
    ),
    "alpaca": Repository("tatsu-lab/alpaca", alpaca, of_splits("train"), "alpaca", INSTRUCTIONS),
    "gsm8k": Repository(
        "openai/gsm8k",
        gsm8k,
        {f"{stem}-00000-of-00001.parquet": stem for stems in MATH_FILES.values() for stem in stems},
        "question_answer",
        [["Two and two?", "main/train 2+2=<<2+2=4>>4\n#### 4"]],
        configs=MATH_FILES,
    ),
    "ultrachat": Repository(
        "HuggingFaceH4/ultrachat_200k",
        ultrachat,
        of_splits(*CHAT_SPLITS),
        "messages",
        [["A fish?", "train_sft carp", "More?", "train_sft eel"]],
        configs={"default": [f"data/{split}" for split in CHAT_SPLITS]},
    ),
    "ultrafeedback": Repository(
        "HuggingFaceH4/ultrafeedback_binarized",
        ultrafeedback,
        of_splits(*FEEDBACK_SPLITS),
        "pairs",
        [["A fish?", "train_prefs carp"]],
        "train_prefs wren",
        {"default": [f"data/{split}" for split in FEEDBACK_SPLITS]},
    ),
    "stack_exchange_paired": Repository(
        "lvwerra/stack-exchange-paired",
        stack_exchange,
        {f"data/{part}/train-00000.parquet": part for part in ("finetune", "reward", "rl", "evaluation")},
        "stack_exchange_pairs",
        [["A fish?", "rl carp"]],
        "rl wren",
    ),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder of repositories. `datasets` reads one as it reads the hub's, with its card, subsets and splits."""
    root = tmp_path / "hub"

    def from_folder(load):
        return lambda path, **named: load(str(root / path), **named)

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    for name in ("load_dataset", "load_dataset_builder"):
        monkeypatch.setattr(datasets, name, from_folder(getattr(datasets, name)))
    return root


def as_chatml(contents):
    return "\n".join(f"<|im_start|>{said['role']}\n{said['content']}<|im_end|>" for said in chat(*contents))


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("source", ["hub", "clone"])
@pytest.mark.parametrize("preset", [name for name in presets("dataset") if name != "sample"])
def test_a_dataset_preset_reads_its_own_part_of_the_real_layout(preset, source, hub, tiny_model):
    repository = DATASETS[preset]
    folder = repository.write(hub)
    assert compose("sft", [f"dataset={preset}"]).dataset.path == repository.name
    run = [f"model.name={tiny_model}", f"dataset={preset}", *[f"dataset.path={folder}"] * (source == "clone")]

    seen = previewed(*run)
    assert (seen["format"], seen["dropped"], list(seen["warnings"])) == (repository.format, {}, [])
    assert [row["text"] for row in seen["rows"]] == list(map(as_chatml, repository.chats))
    replies = ["".join(f"{reply}<|im_end|>" for reply in contents[1::2]) for contents in repository.chats]
    assert [row["trained"] for row in seen["rows"]] == replies
    if repository.rejected:
        (pair,) = previewed(*run, recipe="dpo")["rows"]
        assert pair["prompt"] + pair["chosen"] == as_chatml(repository.chats[0])
        assert (pair["chosen"], pair["rejected"]) == (replies[0], f"{repository.rejected}<|im_end|>")


@pytest.mark.parametrize(
    ("recipe", "file", "format_", "column", "learnt"),
    [
        ("sft", "examples.jsonl", "prompt_completion", "completion", "trained"),
        ("dpo", "pairs.jsonl", "pairs", "chosen", "chosen"),
    ],
)
def test_the_sample_is_read_whole(recipe, file, format_, column, learnt, tiny_model):
    rows = (SAMPLE_FOLDER / file).read_bytes().splitlines()
    seen = previewed(f"model.name={tiny_model}", "dataset=sample", recipe=recipe)
    assert (seen["format"], seen["rows_kept"], seen["truncated"]) == (format_, len(rows), 0)
    assert seen["rows"][0][learnt] == json.loads(rows[0])[column] + "<|im_end|>"
