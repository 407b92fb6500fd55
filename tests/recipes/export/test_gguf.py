"""A GGUF file in the real llama.cpp is held to the safetensors export in transformers."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from tests.support.commands import command, refusal
from tests.support.families import make_published, published_class
from tests.support.llama_cpp import SERVER, serving
from tests.support.ollama import OLLAMA, serving_in_ollama
from tests.support.runs import PLAIN_SGD, train_here
from tests.support.tiny import CHATML, WORDS, make_model, words, write_rows

needs_llama_cpp = pytest.mark.skipif(not SERVER, reason="llama.cpp is not installed")
TEXT = "He's 12345 redGreen  cats,\n\n (the)\tstar's 星 moon!"
SMALL = {"intermediate_size": 128, "num_key_value_heads": 2, "max_position_embeddings": 256, "pad_token_id": None}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
STRETCHED = {"rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]}
FAMILIES = [
    (
        "llama",
        {"rope_parameters": STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    (
        "mistral",
        {"head_dim": 32, "tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
    ("mixtral", {"num_local_experts": 4}),
    ("qwen2", {"rope_parameters": STRETCHED | {"rope_type": "yarn"}}),
    ("qwen3", {"head_dim": 32}),
    ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}),
    ("gemma2", GEMMA | {"final_logit_softcapping": 3.0, "hidden_act": "gelu_pytorch_tanh"}),
    ("gemma3_text", GEMMA | {"num_hidden_layers": 6}),
    ("phi3", {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 32, "rope_parameters": LONG}),
    ("gpt2", {}),
]


def exported(small_run, *overrides):
    run = f"run={train_here('sft', *small_run['sft'], *PLAIN_SGD, 'model.name=base', *overrides).folder}"
    command("export", run, "to=plain")
    return run


def next_token_scores(ids):
    model = published_class(AutoConfig.from_pretrained("plain")).from_pretrained("plain")
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(-1)


def next_token_error(post, ids):
    """The largest among the likeliest tokens' log-probabilities."""
    expected = next_token_scores(ids)
    # The server reports nothing until a letter is whole.
    said = post("completion", prompt=ids, n_predict=1, n_probs=20, temperature=0, logit_bias=[[ids[-1], 100]])
    likeliest = said["completion_probabilities"][0]["top_logprobs"]
    assert len(likeliest) == 20
    return max(abs(one["logprob"] - expected[one["id"]].item()) for one in likeliest)


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(("family", "shape"), FAMILIES, ids=dict(FAMILIES))
def test_llama_cpp_computes_what_transformers_does(small_run, family, shape):
    make_model(Path("base"), family, **SMALL | shape)
    # llama.cpp takes LongRoPE's factors by the size of its context, so the export's check sees short rows differ.
    command("export", exported(small_run, "train.max_steps=1", "speed=off"), "to=one.gguf", f"check={family != 'phi3'}")
    tokenizer = AutoTokenizer.from_pretrained("plain")
    with serving("one.gguf") as post:
        assert next_token_error(post, tokenizer.encode(words(0, 50))) < 5e-3
        assert post("tokenize", content=TEXT)["tokens"] == tokenizer.encode(TEXT)


# As Gemma 3 is from 4B up: only every sixth layer is global, and only those have their positions scaled.
GEMMA_4B = GEMMA | {
    "num_hidden_layers": 7,
    "layer_types": [*["sliding_attention"] * 5, "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
WRAPPERS = {
    "gemma3": GEMMA_4B,
    "mistral3": {"sliding_window": None},
    "smolvlm": FAMILIES[0][1],
    "llava_next": {},  # which has a weight beside its towers
}


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("family", WRAPPERS)
def test_a_model_that_also_takes_images_gives_its_language_model(small_run, family):
    make_published(Path("base"), family, vocab_size=448, initializer_range=0.1, **WRAPPERS[family])
    printed, said = command("export", exported(small_run, "train.max_steps=1"), "to=one.gguf", "json=true")
    assert not json.loads(printed)["converted"]
    assert "takes only text" in " ".join(said.split())
    tokenizer = AutoTokenizer.from_pretrained("plain")
    assert len(tokenizer) < 448
    with serving("one.gguf") as post:
        assert next_token_error(post, tokenizer.encode(words(0, 50))) < 5e-3


def sentencepiece_like(scheme):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator([" ".join(WORDS * 2)], trainers.BpeTrainer(vocab_size=100, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    pieces = ["<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    merges = list(map(tuple, learnt["merges"]))
    model = models.BPE({piece: at for at, piece in enumerate(pieces)}, merges, unk_token="<unk>", byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


@pytest.mark.slow
@pytest.mark.skipif(not OLLAMA, reason="Ollama is not installed")
def test_ollama_computes_what_transformers_does_for_gemma_3_with_a_tower():
    """Ollama 0.24 has an implementation of Gemma 3 of its own, whose sliding window is one token too wide."""
    shape = GEMMA_4B | {"sliding_window": 128}
    make_published(Path("base"), "gemma3", vocab_size=448, initializer_range=0.1, pad_token_id=2, **shape)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=sentencepiece_like("never"), bos_token="<s>", eos_token="</s>", chat_template=CHATML
    )
    tokenizer.save_pretrained("base")
    # Ollama reports nothing of a byte that is no whole letter, so the run must learn to begin with a word.
    rows = write_rows(Path("rows.jsonl"), [{"prompt": words(0, 30), "completion": "cat"}])
    steps = ["adapter=none", "train.learning_rate=3e-3", "train.max_steps=20", "model.chat_template=gemma3"]
    run = f"run={train_here('sft', 'model.name=base', f'dataset.path={rows}', *steps).folder}"
    command("export", run, "to=plain")
    command("export", run, "format=gguf", "to=out", "check=false")

    chat = [{"role": "user", "content": words(0, 30)}]
    ids = AutoTokenizer.from_pretrained("plain").apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    with serving_in_ollama("out") as post:
        scored = {"logprobs": True, "top_logprobs": 20, "options": {"num_predict": 1, "num_thread": 1}}
        said = post("api/chat", model="mine", messages=chat, stream=False, **scored)
    assert said["prompt_eval_count"] == len(ids)
    likeliest = [one["logprob"] for one in said["logprobs"][0]["top_logprobs"]]
    assert likeliest == pytest.approx(next_token_scores(ids).topk(20).values.tolist(), abs=2e-2)


def byte_level(pattern):
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    # Every piece of the text gets a token, so that it shows where the text is cut.
    trainer = trainers.BpeTrainer(vocab_size=380, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator([TEXT], trainer)
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, tokenizer.pre_tokenizer])
    return tokenizer


def with_tokenizer(backend):
    make_model(Path("base"), template=None)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template="<s>" + CHATML
    )
    tokenizer.save_pretrained("base")


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("kind", ["first", "always", "llama-bpe", "qwen2", "tekken", "gpt-4o"])
def test_llama_cpp_cuts_text_as_the_tokenizer_does(small_run, kind):
    from recipes.export.gguf.vocabulary import _PRE_TOKENIZERS

    patterns = {name: steps[0] for steps, name in _PRE_TOKENIZERS.items()}
    with_tokenizer(byte_level(patterns[kind]) if kind in patterns else sentencepiece_like(kind))
    command("export", exported(small_run, "train.max_steps=1"), "to=one.gguf")
    # Where a space is put after each control token, llama.cpp would add it to one that is there already.
    chat = f"<s>{TEXT}</s>red"
    if kind != "always":
        chat += "<s> cat"
    expected = AutoTokenizer.from_pretrained("plain").encode(chat, add_special_tokens=False)
    with serving("one.gguf") as post:
        assert post("tokenize", content=chat)["tokens"] == expected


def test_the_rules_of_cutting_are_the_ones_that_transformers_knows():
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    from recipes.export.gguf.vocabulary import _PRE_TOKENIZERS

    assert (_PRE_TOKENIZERS[TikTokenConverter().pattern,], _PRE_TOKENIZERS[PRETOKENIZE_REGEX,]) == (
        "llama-bpe",
        "qwen2",
    )


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(("precision", "template"), [("bf16", "llama3"), ("fp16", "gemma")])
def test_it_chats_and_stops_on_a_token_that_the_run_added(tiny_model, precision, template):
    Path("rows.jsonl").write_text(json.dumps({"prompt": "red", "completion": "cat sun"}))
    by_heart = ["adapter=none", "train.learning_rate=3e-3", "train.max_steps=40", "dataset.system_prompt=salt"]
    result = train_here(
        "sft", f"model.name={tiny_model}", "dataset.path=rows.jsonl", f"model.chat_template={template}", *by_heart
    )
    command("export", f"run={result.folder}", "format=gguf", "to=out", f"precision={precision}")

    assert sorted(file.name for file in Path("out").iterdir()) == ["Modelfile", "README.md", "model.gguf"]
    assert "salt" in Path("out/Modelfile").read_text()
    chat = [{"role": "system", "content": "salt"}, {"role": "user", "content": "red"}]
    with serving("out/model.gguf") as post:
        said = post("v1/chat/completions", messages=chat, temperature=0, max_tokens=20)
    assert (said["choices"][0]["message"]["content"], said["choices"][0]["finish_reason"]) == ("cat sun", "stop")
    prompt = AutoTokenizer.from_pretrained(result.folder / "model").apply_chat_template(
        chat, add_generation_prompt=True
    )
    assert said["usage"]["prompt_tokens"] == len(prompt["input_ids"])


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: make_model(Path("base"), "gpt_neo", attention_types=[[["global"], 2]], num_layers=2), "is gpt_neo"),
        (lambda: make_model(Path("base"), hidden_act="gelu"), "this model's activation"),
        (lambda: make_published(Path("base"), "qwen3_vl"), "is qwen3_vl"),
        (lambda: make_model(Path("base"), "gemma2", **SMALL | GEMMA, use_bidirectional_attention=True), "directions"),
        (lambda: with_tokenizer(byte_level(r"\w+")), "kind of tokenizer"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(small_run, make, why):
    make()
    assert why in refusal("export", exported(small_run, "train.max_steps=1"), "format=gguf", "to=out")
    assert sorted(path.name for path in Path().iterdir()) == ["base", "plain", "runs"]


def test_the_export_says_which_writer_ran_and_why(small_run):
    """A script that only leaves a file stands in for llama.cpp's converter, which no package has."""
    Path("checkout").mkdir()
    Path("checkout/convert_hf_to_gguf.py").write_text("import sys\nopen(sys.argv[3], 'w').write('converted')")
    told = {}
    for family in ("llama", "gpt_neox"):
        model = f"model.name={make_model(Path(family), family, intermediate_size=128)}"
        result = train_here("sft", *small_run["sft"], model, "train.max_steps=1")
        options = [f"to={family}.gguf", "llama_cpp=checkout", "check=false"]
        told[family] = " ".join(command("export", f"run={result.folder}", *options)[0].split())
    assert "Tunewright's own writer wrote the file" in told["llama"]
    assert "convert_hf_to_gguf.py wrote the file" in told["gpt_neox"]
    assert "this model is gpt_neox" in told["gpt_neox"]
