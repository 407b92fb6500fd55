"""KTO, distillation and GRPO as a user meets them: their rows, their mistakes, and the commands around them."""

from pathlib import Path

import pytest
import torch
from sklearn.metrics import roc_auc_score

from recipes import RunError, UserError
from recipes.evaluate.intervals import compare_ranking
from recipes.methods.rewards.functions import find_rewards
from recipes.training.checkpoints import damage_of
from recipes.training.reference import Reference
from tests.support.commands import answer, command, refusal
from tests.support.runs import PLAIN_SGD, assert_same_training, copy_of, reference, train_here
from tests.support.tiny import EXAMPLES, LABELLED, PAIRS, make_model, write_rows

BRIEFLY = ["train.max_completion_length=5", "train.num_generations=2", "train.batch_size=2"]
BRIEFLY += ["train.mask_truncated_completions=false"]


def rows_of(tiny_model, rows):
    return [f"model.name={tiny_model}", f"dataset.path={write_rows(Path('rows.jsonl'), rows)}"]


@pytest.mark.parametrize("recipe", ["kto", "distill", "grpo"])
def test_every_command_takes_the_recipe(unpaired_run, recipe):
    settings = [f"recipe={recipe}", *unpaired_run[recipe]]
    assert answer("preview", *settings)["train_sequences"] == 11
    assert answer("plan", *settings)["fits"]
    result = train_here(recipe, *unpaired_run[recipe], *PLAIN_SGD, "output_dir=run")
    found = answer("evaluate", "run=run", "max_new_tokens=4")
    assert {"kto": "ranking_accuracy", "distill": "teacher_kl", "grpo": "exact_match"}[recipe] in found["metrics"]
    assert answer("export", "run=run")["logit_error"] < 1e-3
    page = Path("run/report.html").read_text()
    assert {"kto": "Reward margin", "distill": "KL from the teacher", "grpo": "Groups with no signal"}[recipe] in page
    if recipe == "kto":
        assert found["metrics"]["loss"]["tuned"]["value"] == pytest.approx(
            result.summary["eval_after"]["loss"], abs=1e-4
        )
    if recipe == "grpo":
        assert "Reward: vowels" in page
        assert "grpo.jsonl, line" in page
        assert "rewards/vowels" in answer("evaluate", "run=run", "max_new_tokens=4", "allow_code=true")["metrics"]
        printed, _ = command("evaluate", "run=run", "generate=0")
        assert printed.startswith("warning: the run's rewards are left out, since generate=0")


def test_labels_are_read_however_they_are_spelt_and_the_rarer_weighs_more(tiny_model):
    words = ["true", "Yes", "1", "good", "GOOD ", "1.0", "False", "bad"]
    Path("rows.csv").write_text(
        "prompt,completion,label\n" + "".join(f"{n},cat,{word}\n" for n, word in enumerate(words))
    )
    settings = ["recipe=kto", f"model.name={tiny_model}", "dataset.path=rows.csv", "dataset.eval_fraction=0", "show=9"]
    found = answer("preview", *settings)
    assert [row["label"] for row in found["rows"]] == [[1]] * 6 + [[0]] * 2
    assert "6 good and 2 bad, with train.desirable_weight=1 and train.undesirable_weight=3" in found["notes"][-1]
    assert "undesirable_weight=1" in answer("preview", *settings, "train.desirable_weight=2")["notes"][-1]
    Path("rows.csv").write_text("prompt,completion,label\na,b,good\nc,d,4")
    assert "line 3: label is neither good nor bad" in refusal("preview", *settings)


def test_a_pair_gives_both_labels_and_one_label_alone_is_warned_of(tiny_model):
    found = answer("preview", "recipe=kto", *rows_of(tiny_model, PAIRS))
    assert [(row["label"], row["trained"].split("<")[0]) for row in found["rows"][:2]] == [
        ([1], PAIRS[0]["chosen"]),
        ([0], PAIRS[0]["rejected"]),
    ]
    only_bad = answer("preview", "recipe=kto", *rows_of(tiny_model, [row | {"label": 0} for row in EXAMPLES]))
    assert "every training row is bad" in only_bad["warnings"][0]


@pytest.mark.parametrize(
    ("recipe", "rows", "named"),
    [
        ("kto", EXAMPLES, "recipes.sft"),
        ("dpo", LABELLED, "recipes.kto"),
        ("sft", [{"prompt": "a"}], "recipes.grpo"),
        ("grpo", [{"text": "a"}], "recipes.sft"),
        ("grpo", [{"chosen": "a b", "rejected": "a c"}], "recipes.dpo"),
    ],
)
def test_rows_of_the_wrong_kind_name_the_recipe_that_takes_them(tiny_model, recipe, rows, named):
    rewards = ["rewards=valid_json"] * (recipe == "grpo")
    assert named in refusal("preview", f"recipe={recipe}", *rows_of(tiny_model, rows), *rewards)


@pytest.mark.parametrize("text", ["prompt\nred, cat\nsun\n", 'Question,level\n"red, cat",1\nsun,2\n'])
def test_a_table_of_prompts_alone_is_read(tiny_model, text):
    Path("rows.csv").write_text(text.replace("\nred, cat", '\n"red, cat"'))
    found = answer("preview", "recipe=grpo", f"model.name={tiny_model}", "dataset.path=rows.csv", "rewards=valid_json")
    assert [row["prompt"].split("\n")[1] for row in found["rows"]] == ["red, cat<|im_end|>", "sun<|im_end|>"]


@pytest.mark.parametrize(
    ("recipe", "setting", "told"),
    [
        ("sft", "rewards=[valid_json]", "a key of recipes.grpo"),
        ("dpo", "teacher.name=a", "a key of recipes.distill"),
        ("distill", "train.beta=1", "name the model to learn from"),
        ("grpo", "train.beta=0", "name the rewards"),
        ("grpo", "rewards=[final_numbr]", "Did you mean final_number?"),
        ("grpo", "rewards=['regex:(']", "no regular expression"),
        ("grpo", "rewards=[gone.py]", "gone.py does not exist"),
        ("grpo", "rewards=[exact_match]", "needs each row's answer"),
        ("grpo", "rewards=[regex:a{1,3}]", "Quote a pattern inside the list"),
        ("grpo", "train.top_k=-1", "expected 0 or more"),
        ("kto", "train.batch_size=1", "leaves the KL term no other row"),
        ("grpo", "train.num_iterations=2", "train.num_iterations is not supported"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(tiny_model, recipe, setting, told):
    assert told in refusal(recipe, *rows_of(tiny_model, [{"prompt": "a"}, {"prompt": "b"}]), setting)


def test_the_reference_is_the_rows_answer_or_else_its_column_of_that_name(tiny_model):
    rows = [{"prompt": "a", "answer": 2, "reference": "Smith 2020"}, {"prompt": "b", "reference": 0}]
    found = answer("preview", "recipe=grpo", *rows_of(tiny_model, rows), "rewards=final_number")
    assert [row["reference"] for row in found["rows"]] == ["2", "0"]


def test_a_repeat_on_other_labels_weighs_them_anew(tiny_model):
    train_here("kto", *rows_of(tiny_model, LABELLED[:4]), "dataset.eval_fraction=0", "output_dir=run")
    write_rows(Path("rows.jsonl"), LABELLED[:3])
    assert "train.undesirable_weight=2" in answer("preview", "recipe=kto", "run/config.yaml")["notes"][-1]


def test_built_in_rewards():
    replies, references = ["It is 1,000.", '{"a": 1}', "yes "], ["#### 1000", None, "yes"]
    named = ["exact_match", "final_number", "valid_json", r"regex:\d\.$", "length:4"]
    given = {"completions": replies, "completion_ids": [[0] * 8, [0] * 4, [0]], "reference": references}
    given["completions_without_thought"] = replies
    assert {reward.name: reward.function(**given) for reward in find_rewards(named)} == {
        "exact_match": [False, None, True],
        "final_number": [True, None, None],
        "valid_json": [False, True, False],
        "regex": [True, False, False],
        "length": [0.5, 1, 1],
    }


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("[1 / 0]", "ZeroDivisionError"),
        ("[float('nan')] * len(n)", "it returned nan"),
        ("[1]", "1 values for 2 replies"),
    ],
)
def test_a_reward_that_fails_names_its_row_and_leaves_the_checkpoint_whole(tiny_model, fault, told):
    Path("mine.py").write_text(
        f"def picky(n, completion_ids, **_):\n    return {fault} if 3 in n else [ids[0] for ids in completion_ids]"
    )
    settings = [*rows_of(tiny_model, [{"prompt": "red", "n": n} for n in range(6)]), "dataset.eval_fraction=0"]
    settings += [*BRIEFLY, "train.save_steps=1", "train.train_sampling_strategy=sequential", "output_dir=run"]
    with pytest.raises(RunError, match=f"the reward picky failed on rows.jsonl, line 4, with .*{told}"):
        train_here("grpo", *settings, "rewards=mine.py")
    assert damage_of(Path("run/checkpoints/checkpoint-1")) is None

    Path("mine.py").write_text("raise SystemExit('imported')")
    for arguments in (["resume=run"], ["run/config.yaml"]):
        assert "through the reward mine.py" in refusal("grpo", *arguments)
    command("chat", "run=run", "checkpoint=last", "prompt=a", "max_new_tokens=1")


def test_a_reward_that_scores_all_alike_is_told_before_the_first_step(tiny_model, capsys):
    Path("mine.py").write_text("async def reward(prompts, **_):\n    return [1.0] * len(prompts)")
    result = train_here("grpo", *rows_of(tiny_model, EXAMPLES), *BRIEFLY, "rewards=[mine.py]", "train.max_steps=1")
    printed = capsys.readouterr().out
    assert printed.index("the reward reward scores alike") < printed.index("reward 1.000  no signal 100%  cut")
    assert result.metrics[1]["frac_reward_zero_std"] == 1
    assert "finished already" in command("grpo", result.folder / "config.yaml", "allow_code=true")[0]


def test_samples_follow_the_models_distribution(tiny_model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    Path("mine.py").write_text(
        "def first(completion_ids, **_):\n    print(*(ids[0] for ids in completion_ids), file=open('seen', 'a'))\n"
        "    return [0] * len(completion_ids)"
    )
    settings = ["train.num_generations=2000", "train.max_completion_length=1", "train.temperature=0.3"]
    train_here("grpo", *rows_of(tiny_model, [{"prompt": "red"}]), "rewards=mine.py", *settings)
    seen = torch.tensor(list(map(int, Path("seen").read_text().split())))

    chat = [{"role": "user", "content": "red"}]
    inputs = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    due = (AutoModelForCausalLM.from_pretrained(tiny_model)(**inputs).logits[0, -1] / 0.3).softmax(0).topk(5)
    assert [(seen == token).float().mean() for token in due.indices] == pytest.approx(due.values.tolist(), abs=0.03)
    assert due.values[0] > 0.06


def test_a_teacher_may_be_a_run_and_quantized_but_not_of_another_vocabulary(small_run):
    copy_of(reference("sft", *small_run["sft"], *PLAIN_SGD), "teacher")
    settings = [*small_run["sft"], "teacher.name=teacher", "train.beta=0", "train.max_steps=8"]
    plain = train_here("distill", *settings, "train.learning_rate=2e-3", "output_dir=student").summary
    assert plain["eval_after"]["loss"] < plain["eval_before"]["loss"] / 2
    kl = answer("evaluate", "run=student", "generate=0")["metrics"]["teacher_kl"]
    assert 0 < kl["base"]["value"] < plain["eval_before"]["loss"]
    assert kl["verdict"] == "better"
    in_nf4 = train_here("distill", *settings, "teacher.quantization=nf4").summary
    assert in_nf4["eval_before"]["loss"] > plain["eval_before"]["loss"]
    assert (
        answer("plan", "recipe=distill", *settings)["memory_gib"]["weights"]
        > answer("plan", *small_run["sft"])["memory_gib"]["weights"]
    )

    stranger = make_model(Path("stranger"))
    (stranger / "tokenizer.json").write_text(
        (stranger / "tokenizer.json").read_text().replace("<|im_start|>", "<|other|>")
    )
    (stranger / "model.safetensors").write_bytes(b"never read")
    with pytest.raises(UserError, match="the teacher stranger has another vocabulary"):
        train_here("distill", *small_run["sft"], "teacher.name=stranger")


def test_a_teacher_that_added_tokens_teaches_as_its_export_does(small_run):
    with_tokens = [*small_run["sft"], "model.chat_template=llama3"]
    train_here("sft", *with_tokens, *PLAIN_SGD, "output_dir=teacher")
    answer("export", "run=teacher", "to=merged")
    of_run = train_here("distill", *with_tokens, *PLAIN_SGD, "teacher.name=teacher")
    assert_same_training(of_run, train_here("distill", *with_tokens, *PLAIN_SGD, "teacher.name=merged"), tolerance=1e-5)


@pytest.mark.parametrize(("recipe", "figure"), [("kto", "rewards/chosen"), ("grpo", "kl")])
def test_after_sft_the_reference_is_the_sft_model(small_run, unpaired_run, recipe, figure):
    copy_of(reference("sft", *small_run["sft"], *PLAIN_SGD), "first")
    result = train_here(recipe, *unpaired_run[recipe], *PLAIN_SGD, "model.name=first", "train.beta=0.5")
    first, second = (abs(entry[figure]) for entry in result.metrics[1:3])
    assert first < 1e-5 < second


def test_the_ranking_is_scikit_learns_area_under_the_curve():
    good, bad = [0.3, 0.1, -0.2, 0.1], [0.1, -0.5, -0.1]
    found = compare_ranking("", [[0] * 4, good], [[0] * 3, bad])
    assert found.tuned.value == pytest.approx(roc_auc_score([1] * 4 + [0] * 3, good + bad))
    assert (found.base.value, found.verdict) == (0.5, "within noise")


def test_ktos_reference_scores_each_rows_own_reply_once(unpaired_run, monkeypatch):
    scored, score = [], Reference.score

    def counting(reference, scorer, rows):
        scored.extend(rows)
        return score(reference, scorer, rows)

    monkeypatch.setattr(Reference, "score", counting)
    train_here("kto", *unpaired_run["kto"], "train.num_train_epochs=3")
    own_replies, for_the_kl = 11 + 5, 3 * 11
    assert len(scored) == own_replies + for_the_kl
