"""What `suspects` lists, for each kind of mistake and of data."""

import json
import random
from pathlib import Path

import pytest

from recipes.data.correction_list import SWAP
from tests.support.commands import answer
from tests.support.spoilt import facts, polite_pairs, tickets
from tests.support.tiny import write_rows

pytestmark = pytest.mark.quick


def check(rows, *arguments):
    """Returns the list's lines, each with the index of its row as `id`, and the command's JSON."""
    write_rows(Path("rows.jsonl"), [row | {"id": index} for index, row in enumerate(rows)])
    Path("list.jsonl").unlink(missing_ok=True)
    result = answer("suspects", "dataset.path=rows.jsonl", "to=list.jsonl", *arguments)
    return [json.loads(line) for line in Path("list.jsonl").read_text().splitlines()], result


def suggestions(rows, *arguments):
    return {line["id"]: line["suggestion"] for line in check(rows, *arguments)[0]}


def random_word(draw):
    return "".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=9))


@pytest.mark.parametrize("rows", [tickets(), facts(), polite_pairs()], ids=["classes", "replies", "pairs"])
def test_sound_rows_give_an_empty_list(rows):
    assert suggestions(rows) == {}


@pytest.mark.parametrize("labels", [("billing", "delivery"), ("billing", "delivery", "login")])
def test_a_wrong_class_and_a_misspelt_one_get_the_right_label(labels):
    rows = tickets(labels)
    rows[0]["label"] = "delivery"
    rows[6]["label"] = "biling"
    assert suggestions(rows) == {0: "billing", 6: "billing"}


def test_repeats_of_a_wrong_row_do_not_vouch_for_each_other():
    wrong = {"text": "zebra quartz invoice refund", "label": "login"}
    repeats = [wrong | {"text": wrong["text"] + ending} for ending in ("", ".", "!", "?", " .")]
    assert suggestions(tickets() + repeats) == dict.fromkeys(range(45, 50), "billing")


def test_labels_that_words_cannot_predict_are_not_learnt_by_heart_or_doubted_at_random():
    draw = random.Random(0)
    lines, result = check([{"text": random_word(draw), "label": draw.choice(["red", "blue"])} for _ in range(200)])
    assert result["checks"][1]["agreement"] < 0.6
    assert any("many wrong rows will be missed" in note for note in result["notes"])
    assert len(lines) < 5


def test_texts_without_words_are_judged_by_their_characters():
    rows = [{"text": "😀😡"[n % 2] * (2 + n // 2), "label": ["glad", "cross"][n % 2]} for n in range(30)]
    rows[10]["label"] = "cross"
    assert suggestions(rows) == {10: "glad"}


def test_replies_that_changed_places_are_given_back_under_a_long_template():
    rows = facts()
    rows[3]["completion"], rows[20]["completion"] = rows[20]["completion"], rows[3]["completion"]
    template = " ".join(f"rule{n}" for n in range(900)) + " {prompt}"
    assert suggestions(rows, f"dataset.prompt={template}") == {n: facts()[n]["completion"] for n in (3, 20)}


def test_a_copied_reply_is_listed_with_the_row_that_it_belongs_to():
    rows = facts()
    rows[3]["completion"] = rows[20]["completion"]
    (line,), _ = check(rows)
    assert (line["id"], line["suggestion"]) == (3, "")
    assert "rows.jsonl, line 21" in line["reason"]


def test_replies_that_share_no_words_with_their_prompts_are_said_to_be_beyond_the_check():
    draw = random.Random(0)
    lines, result = check([{"prompt": random_word(draw), "completion": random_word(draw)} for _ in range(30)])
    assert lines == []
    assert result["checks"][1]["rows"] == 0
    assert any("cannot be told by their words" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        (["Paris", "Lyon", "paris."], {1: "Paris"}),
        (["Paris", "Lyon"], {0: "", 1: ""}),
        (["Paris", "Lyon", "Nice", "Metz"], {}),
    ],
)
def test_a_conflict_lists_the_outvoted_rows_or_all_unless_the_prompt_is_open(replies, expected):
    assert suggestions([{"prompt": "Name a city", "completion": reply} for reply in replies]) == expected


def test_one_question_under_two_system_prompts_is_no_conflict():
    rows = [{"system": f"Speak {name}", "prompt": "Greet me", "completion": name} for name in ("French", "Dutch")]
    assert suggestions(rows) == {}


def test_a_swapped_pair_is_listed_first_and_its_opposite_after_it():
    rows = polite_pairs()
    rows.append(rows[5] | {"chosen": rows[5]["rejected"], "rejected": rows[5]["chosen"]})
    assert list(suggestions(rows).items()) == [(60, SWAP), (5, "")]


def test_marked_replies_conflict_only_if_one_reply_has_both_marks():
    marks = [("red", True), ("blue", False), ("green", True), ("red", False)]
    rows = [{"prompt": "Name a colour", "completion": reply, "label": mark} for reply, mark in marks]
    assert suggestions(rows, "recipe=kto") == {0: "", 3: ""}


@pytest.mark.parametrize("free_rows", [8, 40])
def test_in_a_mix_labels_and_free_replies_are_each_checked_as_what_they_are(free_rows):
    labelled = tickets()
    labelled[0]["label"] = "login"
    free = [row | {"prompt": f"{row['prompt']} invoice refund"} for row in facts(free_rows)]
    write_rows(Path("a.jsonl"), labelled)
    write_rows(Path("b.jsonl"), free)
    result = answer("suspects", "dataset.mix=[a.jsonl,b.jsonl]", "to=list.jsonl")
    assert [(one["source_row"], one["suggestion"]) for one in result["first"]] == [("a.jsonl, line 1", "billing")]
    assert [one["name"] for one in result["checks"]] == ["conflict", "wrong class", "misplaced reply"]


def test_a_sentence_among_labels_is_listed_but_not_offered_a_label():
    rows = [*tickets(), {"text": "invoice refund", "label": "Refunds take three days to arrive."}]
    assert suggestions(rows) == {45: ""}


def test_grpo_gets_no_suggestion_since_its_rewards_read_the_row_itself():
    rows = [{"prompt": row["text"], "answer": row["label"]} for row in tickets()]
    rows[0]["answer"] = "login"
    assert suggestions(rows, "recipe=grpo") == {0: ""}


def test_a_reason_quotes_no_part_of_a_secret():
    secret = "hf_" + "AbCdEfGhIj" * 4
    rows = [{"prompt": "Key?", "completion": reply} for reply in ("none", f"{'word ' * 9}{secret}")]
    _, result = check(rows)
    assert result["suspects"] == 2
    assert "hf_Ab" not in json.dumps(result)
