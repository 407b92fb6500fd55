import pytest
import torch

from plugins.fast import attention, head, lora
from plugins.fast.parts import Part
from recipes.system.cpu import Cpu
from recipes.training.scoring import Scorer
from tests.support.fast import FAMILIES, as_plain, family_model, watched
from tests.support.runs import assert_same_training
from tests.support.tiny import make_model

pytestmark = pytest.mark.quick
ALL = {Part.PADDING_FREE, Part.ATTENTION, Part.SHARED, Part.LORA}
LOSSES = "sigmoid hinge ipo exo_pair nca_pair robust bco_pair"
LOSSES += " aot aot_unpaired apo_zero apo_down discopop sft sigmoid_norm"


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("recipe", ["sft", "dpo"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_trains_as_on_the_plain_path(family, recipe, small_run, tmp_path):
    run = as_plain(recipe, *small_run[recipe], family_model(tmp_path, family), "dataset.system_prompt=red cat sun")
    assert run.trainer.fast_path.on == {"gpt_neo": {Part.PADDING_FREE, Part.LORA}, "bloom": {Part.LORA}}.get(
        family, ALL
    )


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("recipe", ["sft", "dpo"])
@pytest.mark.parametrize(
    ("setting", "fuses"),
    [
        ("quantization=nf4", True),
        ("adapter=dora", False),
        ("adapter=none", False),
        ("adapter.target_modules=[down_proj]", True),
        ("adapter.target_modules=[q_proj,v_proj,up_proj]", True),
        ("adapter.rank_pattern={k_proj:4,up_proj:8}", True),
    ],
)
def test_every_kind_of_weight_trains_as_on_the_plain_path(setting, fuses, recipe, small_run):
    assert as_plain(recipe, *small_run[recipe], setting).trainer.fast_path.on == (ALL if fuses else ALL - {Part.LORA})


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "settings",
    [
        *([f"train.loss_type={loss}", "train.label_smoothing=0.1", "train.max_steps=2"] for loss in LOSSES.split()),
        # At the usual beta this loss is 50 and its gradients are in the thousands, where fp32 has no fourth decimal.
        # Even at 1 their norm is 30, so the loss is weighted down and the rate up, for the same updates.
        ["train.loss_type=sppo_hard", "train.beta=1", "train.loss_weights=[0.1]", "train.learning_rate=1e-2"],
        ["train.ld_alpha=0.5", "train.use_weighting=true", "train.f_divergence_type=js_divergence"],
        ["adapter=none", "train.sync_ref_model=true", "train.ref_model_sync_steps=1"],
    ],
    ids=lambda settings: settings[0],
)
def test_dpos_variants_keep_the_fast_path(settings, small_run):
    assert Part.SHARED in as_plain("dpo", *small_run["dpo"], *settings).trainer.fast_path.on


@pytest.mark.parametrize("setting", ["train.loss_type=dft", "train.label_smoothing_factor=0.1"])
def test_sfts_variants_keep_the_fast_path(setting, small_run):
    assert as_plain("sft", *small_run["sft"], setting).trainer.fast_path.on == ALL


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("family", FAMILIES)
def test_changing_one_row_never_changes_anothers_logits(family, small_run, tmp_path):
    model = watched("sft", *small_run["sft"], family_model(tmp_path, family), "train.max_steps=1").trainer.model.eval()
    rows = torch.randint(4, 300, (3, 20), generator=torch.Generator().manual_seed(0))
    rows[1, :12] = rows[0, :12]
    with torch.no_grad():
        alone = torch.cat([model(input_ids=row[None]).logits for row in rows])
        for row, start in ((0, 0), (0, 9), (1, 15), (2, 3)):
            changed, others = rows.clone(), torch.arange(3) != row
            changed[row, start:] += 1
            logits = model(input_ids=changed, attention_mask=torch.ones_like(rows), use_cache=False).logits
            torch.testing.assert_close(logits[others], alone[others], atol=2e-5, rtol=0)
            assert not torch.allclose(logits[row], alone[row], atol=1e-2)


def test_a_prompt_is_computed_once_and_the_head_only_where_there_is_loss(small_run):
    trainer, shapes = watched("dpo", *small_run["dpo"], "train.max_steps=1").trainer, []
    pair = trainer.train_dataset[0]
    trainer.model.get_base_model().model.norm.register_forward_hook(lambda _, __, out: shapes.append(out.shape[1]))
    trainer.model.get_base_model().model.register_forward_hook(lambda _, __, out: shapes.append(out[0].shape[1]))
    trainer.compute_ref_log_probs(trainer.model, trainer.data_collator.collate([pair]))
    replies = len(pair["chosen_ids"]) + len(pair["rejected_ids"])
    assert shapes == [len(pair["prompt_ids"]) + replies, replies]


@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_the_reference_scores_each_pair_once(adapter, small_run, monkeypatch):
    scored, score = [], Scorer.score_batch

    def counting(scorer, batch):
        scored.append(len(batch["input_ids"]) // 2)
        return score(scorer, batch)

    monkeypatch.setattr(Scorer, "score_batch", counting)
    run = watched("dpo", *small_run["dpo"], f"adapter={adapter}", "train.num_train_epochs=3")
    assert (sum(scored), run.trainer.ref_model) == (16, None)


def test_the_model_still_generates(small_run, tmp_path):
    model = watched("sft", *small_run["sft"], family_model(tmp_path, "mistral")).trainer.model.eval()
    ids = torch.arange(10, 34).view(2, 12)
    mask = (ids > 13).long()
    tokens = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=3, do_sample=False, eos_token_id=-1)
    model.config._attn_implementation = "eager"
    assert torch.equal(tokens[0, 12:], model.generate(input_ids=ids[:1, 4:], max_new_tokens=3, eos_token_id=-1)[0, 8:])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("owner", "name", "faulty", "lost", "said"),
    [
        (
            attention,
            "_causal_mask",
            lambda q, k, *_: torch.ones(q, k, dtype=torch.bool).tril(),
            Part.SHARED,
            "outputs differ",
        ),
        (lora, "_gate_back", lambda gate, up, _, d: (d, d), Part.LORA, "gradients differ"),
        (lora, "activate", lambda *_: 1 / 0, Part.LORA, "ZeroDivisionError"),
    ],
)
def test_a_part_that_fails_its_check_is_left_out_and_named(
    owner, name, faulty, lost, said, small_run, monkeypatch, capsys
):
    monkeypatch.setattr(owner, name, faulty)
    assert as_plain("dpo", *small_run["dpo"]).trainer.fast_path.on == ALL - {lost}
    assert said in capsys.readouterr().out.partition(f"without {lost}: ")[2].splitlines()[0]


def test_dropout_in_the_fused_layer_is_pefts(small_run):
    trainer = watched("sft", *small_run["sft"], "adapter.dropout=0.3").trainer
    mlp, results = trainer.model.get_base_model().model.layers[0].mlp.train(), []
    x = torch.randn(2, 5, 64, requires_grad=True)
    for _ in ("fused", "plain"):
        torch.manual_seed(0)
        y = mlp(x)
        results.append(
            [y, *torch.autograd.grad(y.square().sum(), [x, *(p for p in mlp.parameters() if p.requires_grad)])]
        )
        trainer.fast_path.on.clear()
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(results[0][0], mlp.eval()(x), atol=1e-4)


def test_a_window_that_only_the_mask_holds_is_not_lost(small_run, tmp_path):
    shape = {"intermediate_size": 32, "num_key_value_heads": 2, "num_local_experts": 2, "sliding_window": 20}
    model = f"model.name={make_model(tmp_path / 'model', 'phimoe', router_jitter_noise=0.0, **shape)}"
    run = watched("sft", *small_run["sft"], model, "adapter=none", "train.max_steps=1")
    assert run.trainer.fast_path.off[Part.ATTENTION] == "the model has its window only in its mask"


def test_neftune_keeps_its_noise(small_run):
    assert watched("sft", *small_run["sft"], "train.neftune_noise_alpha=5").trainer.fast_path.on == {Part.LORA}


def test_a_model_may_change_merged_projections_in_place(small_run, tmp_path):
    model = make_model(tmp_path / "model", "olmo", intermediate_size=96, clip_qkv=0.5)
    assert as_plain("sft", *small_run["sft"], f"model.name={model}").trainer.fast_path.on == ALL


def test_dpos_reference_passes_do_not_go_through_peft(small_run, monkeypatch):
    plain = watched("dpo", *small_run["dpo"], "speed=off").result
    monkeypatch.delattr("peft.PeftModel.disable_adapter")
    assert_same_training(watched("dpo", *small_run["dpo"]).result, plain)


@pytest.mark.slow
@pytest.mark.parametrize("cpu", [Cpu(), Cpu(has_bf16=True, prefers_onednn=True)], ids=["plain", "wide"])
def test_each_kind_of_cpu_takes_its_own_matmuls_to_the_same_result(cpu, small_run, tmp_path, monkeypatch):
    monkeypatch.setattr("plugins.fast.matmul.this_cpu", lambda: cpu)
    with torch.profiler.profile() as profile:
        run = as_plain("sft", *small_run["sft"], family_model(tmp_path, "gpt2", hidden_size=128), "train.max_steps=1")
    assert run.trainer.fast_path.on == ALL
    assert any("_linear_pointwise" in event.name for event in profile.events()) == cpu.prefers_onednn


def test_the_cpus_head_gives_all_that_trls_does(monkeypatch):
    monkeypatch.setattr(head, "_LOGITS_AT_ONCE", 200)
    states, weight, targets = torch.randn(9, 8, requires_grad=True), torch.randn(50, 8), torch.arange(9)
    wanted, results = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1"), []
    for function in (head.cpu_head, head.TRLS_HEAD.apply):
        log_probs, entropy, *rest = function(states, weight, None, targets, 1.0, 32, None, 1.0, wanted, None, None)
        results.append([log_probs, entropy, *rest, *torch.autograd.grad((log_probs * entropy).sum(), states)])
    assert results[0][0].grad_fn.name() == "_HeadBackward"
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
