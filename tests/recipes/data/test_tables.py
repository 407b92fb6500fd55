"""Tables of inputs and answers, prompts built from columns, and what spreadsheets hide."""

import json
import re
import shlex

import openpyxl
import pytest

from recipes.core.errors import UserError
from tests.support.commands import answer, refusal

pytestmark = pytest.mark.quick
TICKETS = [{"subject": "red {body}", "body": "cat", "First Name": "Zoë", "n": 2, "label": "sun"}]


@pytest.fixture
def preview(tiny_model, tmp_path):
    """Return a function that writes `content` to a data file, unless it is None, and runs `preview` on the file."""

    def run(content, *overrides, name="rows.csv", how=answer):
        if content is not None:
            (tmp_path / name).write_text(content, encoding="utf-8")
        return how("preview", f"model.name={tiny_model}", f"dataset.path={name}", "dataset.eval_fraction=0", *overrides)

    return run


def exchanges(report):
    """Return the texts of the messages in each row of a preview."""
    return [
        tuple(re.findall(r"\n(.*?)<\|im_end\|>", row["text"].replace("|>\n<|", "|><|"), re.DOTALL))
        for row in report["rows"]
    ]


@pytest.mark.parametrize("header", ["text,label", "Sentence,Category", "question,intent"])
def test_a_class_is_the_reply_to_its_text(preview, header):
    report = preview(f"{header}\nred,sun\nblue,no\n")
    assert (report["format"], report["warnings"]) == ("text_label", [])
    assert exchanges(report) == [("red", "sun"), ("blue", "no")]


@pytest.mark.parametrize(("good", "bad"), [("1", "0"), ("TRUE", "false")])
def test_labels_without_names_stop_the_run_and_each_advice_works(preview, good, bad):
    table = f"text,label\nred,{good}\nblue,{bad}\n"
    message = preview(table, "dataset.skip_broken=true", how=refusal)
    assert "rows.csv, line 2" in message
    advice = [shlex.split(line.split("  it ")[0])[0] for line in message.splitlines()[1:]]
    learnt = [[row["trained"] for row in preview(table, setting)["rows"]] for setting in advice]
    assert learnt[0] == [f"{good}<|im_end|>", f"{bad}<|im_end|>"]
    assert [len(rows) for rows in learnt] == [2, 1, 2]


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("Classify this: {subject}, {body}", "{label}", ("Classify this: red {body}, cat", "sun")),
        ("{first_name} pays ${n}\\n{{x}}", "[{label}]", ("Zoë pays $2\n{x}", "[sun]")),
        ('"{body}" = {"a": 1}?', '{"x": {"n": {n}}}', ('"cat" = {"a": 1}?', '{"x": {"n": 2}}')),
        ("{body}", "[First Name, n]", ("cat", '{"First Name": "Zoë", "n": 2}')),
    ],
)
def test_prompts_and_replies_are_built_from_columns(preview, prompt, completion, expected):
    settings = f"dataset.prompt={prompt}", f"dataset.completion={completion}"
    assert exchanges(preview(json.dumps(TICKETS), *settings, name="rows.json")) == [expected]


def test_spaces_around_a_label_or_a_field_go_and_labels_that_look_alike_are_told(preview):
    report = preview("text,label\nred, bug \ncat,Bug.\nsun,sales\n")
    assert exchanges(report)[0] == ("red", "bug")
    assert report["warnings"] == ["the labels 'Bug.' and 'bug' are learnt as different classes. Spell them alike."]
    assert exchanges(preview(None, "dataset.completion=[label]"))[0] == ("red", '{"label": "bug"}')


def test_a_built_prompt_serves_pairs_too(prepare):
    data = prepare(
        [{"a": "red", "answer": "x", "chosen": "cat", "rejected": "dog"}], "dataset.prompt=Say {a}", pairs=True
    )
    assert "Say red" in data.tokenizer.decode(data.train[0]["prompt_ids"])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["dataset.prompt={bodi}"], "bodi is not among its columns: subject, body. Did you mean body?"),
        (["dataset.prompt={{body}}"], "names no column"),
        (["dataset.prompt={body}"], "Add dataset.completion="),
        (["dataset.sheet=One"], "has no sheets"),
        (["dataset.subset=one"], "has no such subset"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(preview, settings, expected):
    assert expected in preview("subject,body\nred,cat\n", *settings, how=refusal)


def test_stray_quotes_in_tsv_are_asked_about(preview):
    table = 'prompt\tcompletion\nred\t"cat\nblue\t3"\nsun\tdog\n'
    assert re.search("line 2: a quote.*line 3", preview(table, name="rows.tsv", how=refusal))
    assert exchanges(preview(table, "dataset.quotes=false", name="rows.tsv"))[:2] == [("red", '"cat'), ("blue", '3"')]
    assert preview(table, "dataset.quotes=true", name="rows.tsv")["rows_read"] == 2


def test_a_merged_cell_belongs_to_each_row_and_a_formula_needs_its_value(preview, tmp_path):
    book = openpyxl.Workbook()
    sheet = book.active
    for row in (["text", "label", "id"], ["red", "sun", "=LEN(A2)"], ["blue", None], ["green", "moon"]):
        sheet.append(row)
    sheet.merge_cells("B2:B3")
    book.save(tmp_path / "rows.xlsx")
    assert exchanges(preview(None, name="rows.xlsx")) == [("red", "sun"), ("blue", "sun"), ("green", "moon")]
    sheet["B4"] = "=UPPER(A4)"
    book.save(tmp_path / "rows.xlsx")
    assert "row 4: label is a formula without a stored value" in preview(None, name="rows.xlsx", how=refusal)


def test_the_advice_on_length_counts_only_long_rows(prepare):
    rows = [
        {"prompt": "red", "completion": "cat " * size, "label": good}
        for size, good in [(1, True), (30, True), (1, False)]
    ]
    (warning,) = prepare(rows, "dataset.max_length=24", "dataset.eval_fraction=0").warnings
    assert "2 of 3 rows" in warning
    assert "would keep 1 of them whole" in warning


def test_a_number_of_rows_is_held_out(prepare):
    rows = [{"prompt": f"red {number}", "completion": "cat"} for number in range(30)]
    assert len(prepare(rows, "dataset.eval_rows=7").held_out) == 7
    with pytest.raises(UserError, match="leaves none"):
        prepare(rows, "dataset.eval_rows=30")
