"""Rows in the shapes of well-known datasets are read right, or refused with advice that works when it is pasted."""

import csv
import itertools
import json
import re
import shlex
from pathlib import Path

import pytest

from tests.support.commands import answer, command, refusal
from tests.support.tiny import EXAMPLES, write_rows

pytestmark = pytest.mark.quick

UUID = "0b1e6f52-3c1d-4a7e-9f10-5a2b7c9d8e11"
DATE = "2024-05-01T10:00:00Z"
LINK = "https://example.org/a"
PASSAGE = "The mill has two wheels."
QUESTION = "How many wheels?"
STORY = "The mill stood by the river. It had two wheels."


def chat(*texts):
    """Return the texts as messages of the user and the assistant in turn."""
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": text} for text in texts]


# Each shape has a row, the texts that must be asked, and the reply that must be learnt.
READ = {
    "OpenOrca": (
        {"id": "t0.1", "system_prompt": "Be brief.", "question": QUESTION, "response": "Two."},
        ["Be brief.", QUESTION],
        "Two.",
    ),
    "No Robots": (
        {"prompt": QUESTION, "prompt_id": "ab12" * 16, "messages": chat(QUESTION, "Two."), "category": "Open QA"},
        [QUESTION],
        "Two.",
    ),
    "MATH": (
        {"problem": QUESTION, "level": "Level 2", "type": "Counting", "solution": r"So \boxed{2}.", "answer": "2"},
        [QUESTION],
        r"So \boxed{2}.",
    ),
    "NuminaMath": (
        {"source": "cn_k12", "problem": QUESTION, "solution": "Two.", "messages": chat(QUESTION, "Two.")},
        [QUESTION],
        "Two.",
    ),
    "Capybara": (
        {"source": "Dove", "conversation": [{"input": QUESTION, "output": "Two."}]},
        [QUESTION],
        "Two.",
    ),
    "medical-o1": (
        {"Question": QUESTION, "Complex_CoT": "Count them.", "Response": "Two."},
        [QUESTION],
        "<think>\nCount them.\n</think>\n\nTwo.",
    ),
    "sql-create-context": (
        {"question": QUESTION, "context": "CREATE TABLE w (n INT)", "answer": "SELECT n FROM w"},
        [QUESTION, "CREATE TABLE w"],
        "SELECT n FROM w",
    ),
    "Wikipedia": ({"id": "12", "url": LINK, "title": "Water mill", "text": STORY}, [], STORY),
    "FineWeb": (
        {"text": STORY, "id": f"<urn:uuid:{UUID}>", "dump": "CC-MAIN-2024-10", "url": LINK, "date": DATE}
        | {"file_path": "s3://a/b.gz", "language": "en", "language_score": 0.93, "token_count": 12},
        [],
        STORY,
    ),
    "an app's log": (
        {"Unnamed: 0": 3, "ticket": UUID, "created_at": DATE, "model": "gpt-4o", "prompt": QUESTION}
        | {"completion": "Two.", "metadata": {"note": STORY}},
        [QUESTION],
        "Two.",
    ),
}
REFUSED = {
    "CNN/DailyMail": ({"article": STORY, "highlights": PASSAGE, "id": "ab12" * 10}, [STORY], PASSAGE),
    "BillSum": ({"text": STORY, "summary": PASSAGE, "title": "A mill act"}, [STORY], PASSAGE),
    "SAMSum": ({"id": "138", "dialogue": "Al: Wheels?\nBo: Two.", "summary": PASSAGE}, ["Al: Wheels?"], PASSAGE),
    "MMLU": (
        {"question": QUESTION, "subject": "mills", "choices": ["one", "two"], "answer": "B"},
        [QUESTION, "one", "two"],
        "B",
    ),
    "MMLU as CSV": (
        {"question": QUESTION, "A": "one", "B": "two", "C": "3", "D": "none", "answer": "B"},
        [QUESTION, "A: one", "B: two", "C: 3", "D: none"],
        "B",
    ),
    "ARC": (
        {"id": "M_1", "question": QUESTION, "choices": {"text": ["one", "two"], "label": ["A", "B"]}, "answerKey": "B"},
        [QUESTION, "one", "two"],
        "B",
    ),
    "BoolQ": ({"question": "are there two", "answer": True, "passage": PASSAGE}, ["are there two", PASSAGE], "true"),
    "SQuAD": (
        {"id": "5733be", "title": "Mill", "context": PASSAGE, "question": QUESTION}
        | {"answers": {"text": ["two"], "answer_start": [13]}},
        [PASSAGE, QUESTION],
        "two",
    ),
    "SQuAD as published": (
        {
            "title": "Mill",
            "paragraphs": [{"context": PASSAGE, "qas": [{"question": QUESTION, "answers": [{"text": "two"}]}]}],
        },
        [PASSAGE, QUESTION],
        "two",
    ),
    "SNLI": ({"premise": STORY, "hypothesis": PASSAGE, "label": "entailment"}, [STORY, PASSAGE], "entailment"),
    "AG News": ({"title": "Mill opens", "text": STORY, "label": "local"}, ["Mill opens", STORY], "local"),
    "a German FAQ": (
        {"Nr": "1", "Frage": "Wie viele Räder?", "Antwort": "Sie hat zwei Räder.", "Thema": "Mühle"},
        ["Wie viele"],
        "Sie hat zwei Räder.",
    ),
    "a chat log": (
        {"session_id": "s0", "user_message": QUESTION, "bot_response": "Two.", "feedback": "thumbs_up"},
        [QUESTION],
        "Two.",
    ),
    "SST-2": ({"idx": 0, "sentence": PASSAGE, "label": 1}, [PASSAGE], "1"),
    "Yelp with stars": ({"text": PASSAGE, "stars": 4}, [PASSAGE], "4"),
    "GoEmotions": ({"text": PASSAGE, "labels": ["joy", "pride"], "id": "eebbq"}, [PASSAGE], '["joy", "pride"]'),
    "OPUS": ({"id": "1", "translation": {"en": PASSAGE, "de": "Zwei Räder."}}, [PASSAGE], "Zwei Räder."),
    "a parallel corpus": ({"en": PASSAGE, "de": "Zwei Räder."}, [PASSAGE], "Zwei Räder."),
    "source and target": ({"source": PASSAGE, "target": "Zwei Räder."}, [PASSAGE], "Zwei Räder."),
    "code to explain": (
        {"instruction": "Explain it.", "code": "print(2)", "output": "It prints."},
        ["Explain it.", "print(2)"],
        "It prints.",
    ),
    "MBPP": ({"task_id": 11, "text": "Print two.", "code": "print(2)"}, ["Print two."], "print(2)"),
    "HumanEval": (
        {"task_id": "HE/0", "prompt": "def two():", "canonical_solution": "return 2", "test": "assert two() == 2"},
        ["def two():"],
        "return 2",
    ),
    "HelpSteer": ({"prompt": QUESTION, "response": "Two.", "helpfulness": 4, "verbosity": 1}, [QUESTION], "Two."),
    "a message and its fields": (
        {"message": "Zoë, 31, has moved to Oslo.", "name": "Zoë", "age": "31", "city": "Oslo"},
        ["has moved to Oslo"],
        '{"name": "Zoë", "age": 31, "city": "Oslo"}',
    ),
    "a text and its fields": (
        {"text": "Zoë, 31, has moved.", "First name": "Zoë", "age": "31"},
        ["has moved"],
        '{"First name": "Zoë", "age": 31}',
    ),
}


@pytest.fixture
def run_on(tiny_model):
    """Return a function that writes rows to a file, and returns the arguments of a preview of that file."""

    def arguments(rows, name="rows.jsonl"):
        if name.endswith(".csv"):
            with Path(name).open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
        else:
            write_rows(Path(name), rows)
        return [f"model.name={tiny_model}", f"dataset.path={name}", "dataset.eval_fraction=0", "show=9"]

    return arguments


def advice_in(told):
    """Return the settings that a message suggests, as one list of arguments for each line."""
    return [shlex.split(line) for line in re.findall(r"^ +('?dataset\..*?)  \w", told, re.MULTILINE)]


def is_read_as(report, asked, learnt):
    """Return whether a preview's first row has all the `asked` texts in its prompt, and `learnt` as its reply.

    With nothing asked, the row must be the plain text `learnt`.
    """
    row = report["rows"][0]
    if not asked:
        return row["text"] == f"{learnt}</s>"
    prompt = row["text"].removesuffix(row["trained"])
    reply = re.sub(r"(<\|im_end\|>|</s>)$", "", row["trained"])
    return reply == learnt and all(text in prompt for text in asked)


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("shape", READ)
def test_bookkeeping_does_not_stop_a_run(run_on, shape):
    row, asked, learnt = READ[shape]
    report = answer("preview", *run_on([row]))
    assert is_read_as(report, asked, learnt)
    assert report["warnings"] == []


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("shape", REFUSED)
def test_every_advice_works_and_one_gives_the_right_row(run_on, shape):
    row, asked, learnt = REFUSED[shape]
    is_flat = all(isinstance(value, str) for value in row.values())
    file_name = "rows.csv" if is_flat else "rows.jsonl"
    arguments = run_on([row], file_name)
    advice = [one for one in advice_in(refusal("preview", *arguments)) if "dataset.header" not in one[0]]
    reports = [answer("preview", *arguments, *settings) for settings in advice]
    assert any(is_read_as(report, asked, learnt) for report in reports), advice


@pytest.mark.parametrize(("column", "good", "bad"), [("label", 1, 0), ("thumbs", 1, -1), ("correct", "yes", "no")])
def test_replies_that_are_marked_as_bad_are_not_learnt(run_on, column, good, bad):
    arguments = run_on([row | {column: mark} for row, mark in zip(EXAMPLES[:3], [good, bad, good], strict=True)])
    refusal("preview", *arguments, "dataset.prompt=Say: {prompt}")
    marks = advice_in(refusal("preview", *arguments))[0]
    assert marks == [f"dataset.columns.label={column}"]
    assert answer("preview", *arguments, *marks)["dropped"] == {f"its {column} is {bad}": 1}


@pytest.mark.parametrize(
    ("extra", "good", "bad", "setting"),
    [
        (lambda mark: {"flagged": mark}, "no", "yes", 'dataset.keep={flagged:["no"]}'),
        (lambda mark: {"stars": mark}, 5, 2, 'dataset.keep={stars:["5"]}'),
        (lambda mark: {"rating": mark}, "👍", "👎", "dataset.columns.label=rating"),
        (
            lambda mark: {"metadata": {"feedback": mark}},
            "thumbs_up",
            "thumbs_down",
            "dataset.columns.label=metadata.feedback",
        ),
    ],
)
def test_marks_of_any_kind_can_choose_the_rows(run_on, extra, good, bad, setting):
    arguments = run_on(
        [{"prompt": "red", "completion": reply} | extra(mark) for reply, mark in (("no", bad), ("sun", good))]
    )
    assert [setting] in advice_in(refusal("preview", *arguments))
    assert [row["trained"] for row in answer("preview", *arguments, setting)["rows"]] == ["sun<|im_end|>"]


def test_pairs_whose_winner_changes_from_row_to_row_are_not_reversed(run_on):
    rows = [
        {"prompt": "red", "a": "sun", "b": "no", "winner": "a"},
        {"prompt": "blue", "a": "no", "b": "sun", "winner": "b"},
    ]
    model, path, *others = run_on(rows)
    assert "winner is not used" in refusal(
        "preview", "recipe=dpo", model, path, "dataset.columns={prompt:prompt,chosen:a,rejected:b}"
    )
    sources = (
        f"{{path:rows.jsonl,keep:{{winner:[{won}]}},columns:{{chosen:{won},rejected:{lost}}}}}"
        for won, lost in ("ab", "ba")
    )
    report = answer("preview", "recipe=dpo", model, *others, f"dataset.mix=[{','.join(sources)}]")
    assert [pair["chosen"] for pair in report["rows"]] == ["sun<|im_end|>"] * 2


def test_a_final_answer_is_the_reference_before_a_worked_solution(run_on):
    report = answer("preview", "recipe=grpo", "rewards=exact_match", *run_on([READ["MATH"][0]]))
    assert report["rows"][0]["reference"] == "2"


@pytest.mark.parametrize(
    "names", [("output", "rejected_output"), ("answer", "rejected_answer"), ("response", "rejected")]
)
def test_a_reply_beside_a_rejected_one_is_a_pair(run_on, names):
    arguments = run_on([{"prompt": "red"} | dict(zip(names, ("sun", "moon"), strict=True))])
    (pair,) = answer("preview", "recipe=dpo", *arguments)["rows"]
    assert (pair["chosen"], pair["rejected"]) == ("sun<|im_end|>", "moon<|im_end|>")
    assert is_read_as(answer("preview", *arguments), ["red"], "sun")


@pytest.mark.parametrize(
    ("extra", "stops"),
    [
        *(({"source": text}, True) for text in ("The cat sleeps", "猫在睡觉。", "print(sum(range(9)))")),
        *(({name: False}, True) for name in ("is_chosen", "chosen", "rejected", "train_on")),
        ({"target_language": "French"}, True),
        ({"task": "Translate into French"}, True),
        ({"choices": ["wood", "iron"]}, True),
        ({"code": "x = 1"}, True),
        ({"_id": {"$oid": "65a"}, "createdAt": {"$date": 17}, "row_number": "001", "conversation_no": "C-12"}, False),
        ({"ticket": "T-1001", "pk": 4, "ts": 1700000000, "day": "01/02/2024", "author": "Smith, J."}, False),
        ({"source": "World Health Organization", "website": "www.a.com", "final_answer": "x = 1"}, False),
    ],
    ids=str,
)
def test_which_columns_stop_a_run(run_on, extra, stops):
    row = {"prompt": "Fix it, with iron or wood.", "completion": "Write x = 1 there."} | extra
    exit_code = 2 if stops else 0
    told = command("preview", *run_on([row]), code=exit_code)[1]
    assert ("could change what is asked" in told) == stops


def test_a_side_of_a_pair_that_happens_to_say_false_does_not_stop_sft(run_on):
    rows = [row | {"chosen": "sun", "rejected": "moon"} for row in EXAMPLES]
    rows[0]["rejected"] = "False"
    assert answer("preview", *run_on(rows))["rows_kept"] == len(rows)


def test_a_column_that_few_rows_fill_stops_a_run_too(run_on):
    rows = [*EXAMPLES, {"prompt": "Explain it.", "code": "print(2)", "completion": "It prints."}]
    told = refusal("preview", *run_on(rows))
    assert "line 17: the column code is not used" in told
    assert answer("preview", *run_on(rows), *advice_in(told)[0])["rows_kept"] == 17


def test_rewards_get_any_column_but_a_question_does_not_lose_its_choices(run_on):
    grpo = ["recipe=grpo", "rewards=exact_match"]
    assert answer("preview", *grpo, *run_on([{"question": QUESTION, "answer": "B", "tests": "assert 2"}]))["rows_kept"]
    assert "choices is not used" in refusal("preview", *grpo, *run_on([REFUSED["MMLU"][0]]))
    assert "columns A, B, C, D are not used" in refusal("preview", *grpo, *run_on([REFUSED["MMLU as CSV"][0]]))


def test_a_user_who_builds_the_question_is_only_warned(run_on):
    report = answer("preview", *run_on([REFUSED["code to explain"][0]]), "dataset.prompt=Do: {instruction}")
    assert [warning.partition(". ")[0] for warning in report["warnings"]] == [
        "these columns are not used, and could matter: code"
    ]


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({"video": "dQw4w9"}, "Only text and images"),
        ({"scan": "a.png"}, "dataset.columns.images"),
        ({"weight": 2}, "as 1"),
    ],
)
def test_a_column_that_cannot_be_used_is_a_warning(run_on, extra, expected):
    assert [expected in warning for warning in answer("preview", *run_on([EXAMPLES[0] | extra]))["warnings"]] == [True]


def test_a_long_list_of_unused_columns_counts_those_that_it_does_not_name(run_on):
    arguments = run_on([EXAMPLES[0] | {f"c{n}": "salt?" for n in range(150)}])
    assert "c19 and 130 more are not used" in refusal("preview", *arguments)
    report = answer("preview", *arguments, "dataset.ignore_columns=all")
    assert len(report["unused_columns"]) == 150
    assert any(note.endswith("c19 and 130 more") for note in report["notes"])


def test_a_name_with_commas_and_quotes_can_be_ignored(run_on):
    arguments = run_on([EXAMPLES[0] | {"Al's notes, [old]": "salt?"}])
    assert answer("preview", *arguments, *advice_in(refusal("preview", *arguments))[-1])["rows_kept"] == 1


def test_the_cells_of_a_table_can_be_json_of_any_type(run_on):
    row = {"text": "red", "zip": "007", "age": "31", "tax": "-1.5e2", "none": "", "vip": "yes", "tags": '["a"]'}
    fields = "dataset.completion=[zip,age:number,tax:number,none:number,vip:boolean,tags:json]"
    (learnt,) = answer("preview", *run_on([row], "rows.csv"), fields)["rows"]
    expected = {"zip": "007", "age": 31, "tax": -150.0, "none": None, "vip": True, "tags": ["a"]}
    assert learnt["trained"] == json.dumps(expected) + "<|im_end|>"
    assert "age is not a plain number" in refusal("preview", *run_on([row | {"age": "1,234"}], "rows.csv"), fields)


def test_labels_that_come_first_in_a_table_without_a_header_are_not_the_prompts(tiny_model):
    labels = ["junk", "fine", "fine", "fine", "fine", "fine"] * 6
    Path("rows.tsv").write_text("".join(f"{label}\tsee you at gate {n}\n" for n, label in enumerate(labels)))
    arguments = [f"model.name={tiny_model}", "dataset.path=rows.tsv"]
    right, swapped = advice_in(refusal("preview", *arguments))
    assert is_read_as(answer("preview", *arguments, *right), ["see you at gate 0"], "junk")
    assert "the 36 rows of rows.tsv have 2 different prompts" in answer("preview", *arguments, *swapped)["warnings"][0]


def test_several_labels_are_the_reply_and_a_row_without_any_is_counted(run_on):
    report = answer("preview", *run_on([{"text": "red", "intents": ["sun", "moon"]}, {"text": "blue"}]))
    assert is_read_as(report, ["red"], '["sun", "moon"]')
    assert report["dropped"] == {"empty reply": 1}


def test_a_graders_target_is_named_as_the_reply(run_on):
    report = answer("preview", *run_on([{"messages": chat("Add 2 and 3."), "target": "5", "parts": "[2, 3]"}]))
    assert any("target is learnt as the reply" in note and "grpo" in note for note in report["notes"])


def test_rows_inside_rows_are_all_read_or_told_of(run_on):
    questions = [{"question": f"{QUESTION} {n}", "answers": [{"text": "two"}]} for n in range(3)]
    parts = [{"context": PASSAGE, "qas": questions[:2]}, {"context": STORY, "qas": questions[2:]}]
    arguments = run_on([{"title": "Mill", "paragraphs": parts}])
    rows = answer("preview", *arguments, *advice_in(refusal("preview", *arguments))[0])["rows"]
    assert [(PASSAGE in row["text"], STORY in row["text"]) for row in rows] == [(True, False)] * 2 + [(False, True)]
    first_only = "dataset.columns={prompt:paragraphs.0.qas.0.question,completion:paragraphs.0.qas.0.answers.0.text}"
    assert "only one is read" in answer("preview", *arguments, first_only)["warnings"][0]


def test_rows_without_names_under_a_splits_name(run_on):
    splits = {"val": [["dim it", "lights"]], "train": [["wake me up", "alarm"], ["lamp on", "lights"]]}
    arguments = run_on([splits], "splits.json")
    told = command("preview", *arguments, code=2)[1]
    assert told.count("it is not a row") == 1
    report = answer("preview", *arguments, *advice_in(told)[0])
    assert report["rows_kept"] == 2
    assert is_read_as(report, ["wake me up"], "alarm")
