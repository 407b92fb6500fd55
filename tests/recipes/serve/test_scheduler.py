"""Jobs that join and leave a batch get the tokens that each would get alone."""

from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, BartConfig, BartForCausalLM, GenerationConfig

from recipes.config.compose import compose
from recipes.config.recipes import DEFAULT_RECIPE
from recipes.core.errors import RunError
from recipes.images.references import PromptIds
from recipes.inference import loading
from recipes.inference.packing import PackedLinear, pack_linear_layers
from recipes.inference.responder import Responder
from recipes.inference.sampling import Sampling, TokenChooser
from recipes.models.decoding import decode
from recipes.planning.batching import BatchLimit, MemoryBudget
from recipes.run_folder.opening import open_run
from recipes.serve.errors import ApiError
from recipes.serve.jobs import Job
from recipes.serve.running import RunningJobs
from recipes.serve.scheduler import Scheduler
from recipes.serve.sharing import can_share_batches
from tests.support.apple import stop_one_pass_late
from tests.support.families import make_published, published_class
from tests.support.runs import train_here
from tests.support.tiny import make_model, words, write_rows

NO_STOP = [383]
NEVER_STOPPING = Sampling(logit_bias={383: -100, 1: -100, 3: -100})
# Each as (prompt's tokens, reply's tokens). The longest row comes second and leaves early, and windows have 16 tokens.
SIZES = [(5, 22), (30, 4), (1, 9), (12, 14), (19, 3)]


def job_of(prompt_length, reply_length, deliver=lambda token: None, side="tuned", constraint=None):
    prompt = PromptIds([10 + (7 * index + prompt_length) % 300 for index in range(prompt_length)])
    chooser = TokenChooser(NEVER_STOPPING, prompt, constraint)
    return Job(side, prompt, reply_length, NO_STOP, chooser, deliver, top_log_probs=0)


def loaded(folder):
    model = published_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder).eval()
    model.generation_config = GenerationConfig(eos_token_id=NO_STOP, pad_token_id=1)
    return model


def assert_as_alone(model, *, shares):
    """Starts a job after every second token, and compares each token's probability with that of plain `generate`."""
    delivered = [[] for _ in SIZES]
    jobs = [job_of(*size, tokens.append) for size, tokens in zip(SIZES, delivered, strict=True)]
    options = {"output_logits": True, "return_dict_in_generate": True, "suppress_tokens": [1, 3, 383]}
    alone = [model.generate(torch.tensor([job.prompt]), max_new_tokens=job.max_new_tokens, **options) for job in jobs]

    pack_linear_layers(model)
    running, waiting, most_rows = RunningJobs(can_share=can_share_batches(model)), list(jobs), 0
    while waiting or running.jobs:
        with torch.inference_mode():  # as `Models.using` has it, outside of which the scheduler drops rows
            if waiting:
                running.start(model, waiting.pop(0), None)
            most_rows = max(most_rows, len(running.jobs))
            if running.jobs:
                running.advance(model, iter([False, True]).__next__)
        running.keep([job for job in running.jobs if not job.has_ended])

    assert (most_rows >= 3) == shares
    for job, tokens, output in zip(jobs, delivered, alone, strict=True):
        assert job.tokens == output.sequences[0, len(job.prompt) :].tolist()
        expected = torch.cat(output.logits).log_softmax(1)[range(len(tokens)), job.tokens]
        assert [token.log_prob for token in tokens] == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.slow_after(4)
@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gemma3",
        "qwen3_5_text",
        "gpt2",
        "gpt_oss",
        "lfm2",
        "granitemoehybrid",
        "deepseek_v3",
        "gemma4",
    ],
)
def test_rows_of_any_family_share_a_batch(family):
    assert_as_alone(loaded(make_published(Path("model"), family, initializer_range=0.1)), shares=True)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("family", ["mamba", "qwen3_vl", "falcon_mamba", "minimax", "deepseek_v32"])
def test_a_model_whose_rows_cannot_share_a_batch_answers_in_turn(family):
    assert_as_alone(loaded(make_published(Path("model"), family, initializer_range=0.1)), shares=False)


def test_a_model_whose_positions_count_the_padding_is_found_out_by_a_trial():
    config = BartConfig(vocab_size=384, d_model=64, decoder_layers=2, decoder_ffn_dim=96, init_std=0.2)
    config.forced_eos_token_id = None
    BartForCausalLM(config).save_pretrained("model")
    assert_as_alone(loaded("model"), shares=False)


@pytest.mark.parametrize("family", ["mamba", "rwkv", "recurrent_gemma"])
def test_copies_of_prompts_get_the_replies_of_one_call_of_generate_in_a_recurrent_model(family):
    more = {"recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 64, "intermediate_size": 96}}.get(family, {})
    model = loaded(make_model(Path("model"), family, **more))
    prompts = [list(range(10, 19)), list(range(30, 34))]
    assert not can_share_batches(model)
    assert decode(model, prompts, 6, copies=2) == decode(model, [prompts[0]] * 2 + [prompts[1]] * 2, 6)


def test_a_long_row_does_not_change_the_attention_of_others_in_llama_4():
    folder = make_published(Path("model"), "llama4_text", initializer_range=0.1, floor_scale=28, attn_scale=2.0)
    assert_as_alone(loaded(folder), shares=True)


def test_a_long_row_does_not_change_the_positions_of_others_under_longrope():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 28, "factor": 8.0}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    assert_as_alone(loaded(make_model(Path("model"), rope_parameters=rope)), shares=True)


def test_a_pass_that_generate_undoes_on_apples_gpu_gives_no_token(tiny_model, monkeypatch):
    stop_one_pass_late(monkeypatch)
    assert_as_alone(loaded(tiny_model), shares=True)


def run_jobs(limit, jobs):
    """Has a scheduler of the folder `run` work until the jobs have ended. Returns each job's deliveries, in order."""
    run = open_run({"run": "run", "checkpoint": "", "base": "", "allow_code": "false"})
    config = compose(DEFAULT_RECIPE, ["precision=fp32"], names_data=True)
    models, _ = loading.load_models(run, config, with_base=True, keeps_both=True)
    scheduler = Scheduler(models, Responder(run, models.tokens.tokenizer), limit, can_share=True)
    deliveries = []
    for job in jobs:

        def deliver(token, job=job):
            deliveries.append((job, token))
            if all(other.has_ended for other in jobs):
                scheduler.close()

        job.deliver = deliver
        scheduler.submit(job)
    scheduler.run()
    return models, deliveries


@pytest.fixture
def run():
    make_model(Path("base"), max_position_embeddings=2048)
    rows = write_rows(Path("rows.jsonl"), [{"prompt": words(n, 2), "completion": words(n, 3 + n)} for n in range(8)])
    settings = ["train.max_steps=3", "train.learning_rate=0.02", "dataset.eval_fraction=0", "output_dir=run"]
    train_here("sft", "model.name=base", f"dataset.path={rows}", *settings)


@pytest.mark.usefixtures("run")
def test_replies_that_outgrow_the_memory_wait_and_go_on_where_they_were():
    alone = [job_of(5, 330), job_of(9, 330)]
    run_jobs(BatchLimit(1), alone)

    together = [job_of(5, 330), job_of(9, 330)]
    room_for_600_tokens = MemoryBudget(600, per_token=1, per_prompt_token=0, per_reply=0)
    _, deliveries = run_jobs(BatchLimit(8, room_for_600_tokens), together)
    assert [job.tokens for job in together] == [job.tokens for job in alone]
    order = "".join(str(together.index(job)) for job, _ in deliveries)
    assert order == "01" * 292 + "0" * 38 + "1" * 38


@pytest.mark.usefixtures("run")
def test_the_adapter_is_merged_only_if_a_second_copy_fits_and_the_replies_are_the_same(monkeypatch):
    replies = []
    for free_bytes, is_merged in ((10**12, True), (10**5, False)):
        monkeypatch.setattr(loading, "free_host_bytes", lambda free_bytes=free_bytes: free_bytes)
        jobs = [job_of(5, 20, side=side) for side in ("tuned", "base", "tuned")]
        models, _ = run_jobs(BatchLimit(8), jobs)
        with models.using("tuned") as model:
            assert any("lora_A" in name for name, _ in model.named_modules()) != is_merged
            is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
            assert isinstance(model.get_output_embeddings(), PackedLinear) == is_x86
        replies.append([job.tokens for job in jobs])
    assert replies[0] == replies[1]
    assert replies[0][0] == replies[0][2] != replies[0][1]


@pytest.mark.usefixtures("run")
def test_a_job_that_fails_leaves_the_others_going():
    class FailingAtTheThirdToken:
        taken = 0

        def restrict(self, scores):
            if self.taken == 2:
                raise RunError("too complex")

        def advance(self, token):
            self.taken += 1

    beyond_the_vocabulary = job_of(3, 9)
    beyond_the_vocabulary.prompt = PromptIds([10**6])
    jobs = [job_of(5, 9), job_of(7, 9, constraint=FailingAtTheThirdToken()), beyond_the_vocabulary, job_of(5, 9)]
    _, deliveries = run_jobs(BatchLimit(8), jobs)
    assert [len(job.tokens) for job in jobs] == [9, 2, 0, 9]
    assert jobs[0].tokens == jobs[3].tokens
    assert [(jobs.index(job), error.status) for job, error in deliveries if isinstance(error, ApiError)] == [
        (2, 500),
        (1, 500),
    ]
