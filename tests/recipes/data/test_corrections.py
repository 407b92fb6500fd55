"""`dataset.corrections` gives the rows that editing the data by hand would, and never touches another row."""

import shutil
import subprocess
from pathlib import Path

import openpyxl
import pytest

from recipes.core.errors import UserError
from recipes.core.plugin import Plugin
from recipes.data.correction_list import SWAP, protected_in_csv, row_id_of
from tests.support.spoilt import polite_pairs, read_csv, tickets, write_csv
from tests.support.tiny import write_rows

pytestmark = pytest.mark.quick
ROWS = tickets()
CORRECTED = ["dataset.path=rows.csv", "dataset.corrections=list.csv"]


def line(row, decision, suggestion="", **edits):
    return {**row, **edits, "suggestion": suggestion, "decision": decision, "row_id": row_id_of(row)}


@pytest.fixture
def corrected(prepare):
    def prepared(lines, *overrides, rows=ROWS, **options):
        write_csv("rows.csv", rows)
        write_csv("list.csv", lines)
        return prepare(None, *CORRECTED, *overrides, **options)

    return prepared


def test_a_line_of_spaces_in_the_list_is_passed_over(prepare, corrected):
    expected = corrected([line(ROWS[1], "drop")]).digest
    with Path("list.csv").open("a") as file:
        file.write("   \n")
    assert prepare(None, *CORRECTED).digest == expected


def test_decisions_give_the_rows_that_editing_the_data_would_and_are_counted(prepare, corrected):
    lines = [line(ROWS[0], " Accept", "login"), line(ROWS[1], "DROP"), line(ROWS[2], "keep", "billing")]
    data = corrected([*lines, line(ROWS[3], "", "login")])

    assert data.digest == prepare([ROWS[0] | {"label": "login"}, *ROWS[2:]]).digest
    assert data.audit.dropped == {"dataset.corrections drops it": 1}
    assert "list.csv: rows corrected: 1, dropped: 1, kept: 1, undecided and so kept: 1" in data.notes
    assert "a suggestion in list.csv is taken only where the decision is accept" in data.notes
    assert data.warnings == ()


def test_an_edited_list_is_not_answered_from_the_cache_and_one_that_only_keeps_changes_nothing(prepare, corrected):
    dropped = corrected([line(ROWS[0], "drop")])
    kept = corrected([line(ROWS[0], "keep")])
    assert dropped.digest != kept.digest == prepare(None, "dataset.path=rows.csv").digest


def test_a_decision_follows_its_row_and_covers_its_copies(prepare, corrected):
    moved = [*reversed(ROWS), ROWS[4]]
    data = corrected([line(ROWS[4], "drop")], rows=moved)
    assert data.digest == prepare([row for row in moved if row != ROWS[4]]).digest


def test_a_row_that_has_changed_is_left_alone_with_a_warning(prepare, corrected):
    rows = [ROWS[0] | {"label": "delivery"}, *ROWS[1:]]
    data = corrected([line(ROWS[0], "accept", "login"), line(ROWS[1], "keep")], rows=rows)
    assert data.digest == prepare(rows).digest
    (warning,) = data.warnings
    assert "not applied" in warning
    assert "list.csv, line 2" in warning


def test_a_label_that_is_edited_in_the_copy_of_the_row_is_not_passed_over_in_silence(corrected):
    (warning,) = corrected([line(ROWS[0], "keep"), line(ROWS[1], "", label="login")]).warnings
    assert "first in label at list.csv, line 3" in warning


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([line(ROWS[0], "")], "has no decision"),
        ([line(ROWS[0], "dorp")], "line 2: dorp is not a decision. Did you mean drop?"),
        ([line(ROWS[0], "accept")], "has no suggestion"),
        ([line(ROWS[0], "accept", "logn")], "no other row has. Did you mean login?"),
        ([line(ROWS[0], "accept", SWAP)], "does not read its row as a pair"),
        ([line(ROWS[0], "drop"), line(ROWS[0], "keep")], "decide differently"),
        ([line(ROWS[0], "drop") | {"row_id": ""}], "lost its row_id"),
        ([line({"text": "other", "label": "data"}, "drop")], "made from other data"),
        (ROWS, "has no column row_id"),
    ],
)
def test_a_list_that_cannot_do_what_was_meant_is_refused(corrected, lines, message):
    with pytest.raises(UserError) as refusal:
        corrected(lines)
    assert message in str(refusal.value)


def test_pairs_are_swapped_and_chats_get_another_last_reply(prepare, corrected):
    pairs = polite_pairs(8)
    swapped = pairs[0] | {"chosen": pairs[0]["rejected"], "rejected": pairs[0]["chosen"]}
    data = corrected([line(pairs[0], "accept", SWAP)], rows=pairs, pairs=True)
    assert data.digest == prepare([swapped, *pairs[1:]], pairs=True).digest

    def chat(reply):
        return {"conversations": [{"from": "human", "value": "sun"}, {"from": "gpt", "value": reply}]}

    write_rows(Path("chats.jsonl"), [chat("red")])
    write_rows(Path("list.jsonl"), [line(chat("red"), "accept", "blue")])
    data = prepare(None, "dataset.path=chats.jsonl", "dataset.corrections=list.jsonl")
    assert data.digest == prepare([chat("blue")]).digest


def test_one_list_serves_a_mix_before_its_plugins_and_leaves_held_out_files_alone(prepare):
    class Shouting(Plugin):
        def transform_row(self, row):
            return row | {"text": row["text"].upper()}

    write_csv("a.csv", ROWS[:20])
    write_csv("b.csv", ROWS[20:])
    write_csv("test.csv", ROWS[:1])
    write_csv("list.csv", [line(ROWS[0], "drop"), line(ROWS[30], "drop")])
    settings = ["dataset.mix=[a.csv,b.csv]", "dataset.eval_path=test.csv", "dataset.corrections=list.csv"]
    data = prepare(None, *settings, plugins={"shouting": Shouting()})
    assert (len(data.train), len(data.held_out)) == (len(ROWS) - 2, 1)
    assert not [warning for warning in data.warnings if "list.csv" in warning]


def test_lines_that_a_filter_hides_in_a_sheet_still_count(prepare):
    book = openpyxl.Workbook()
    for cells in (line(ROWS[0], "drop"), line(ROWS[0], "drop").values(), [], line(ROWS[1], "drop").values()):
        book.active.append(list(cells))
    book.active.row_dimensions[2].hidden = True
    book.save("list.xlsx")
    write_csv("rows.csv", ROWS)
    assert prepare(None, "dataset.path=rows.csv", "dataset.corrections=list.xlsx").audit.rows_kept == len(ROWS) - 2


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.skipif(shutil.which("soffice") is None, reason="no LibreOffice on PATH")
@pytest.mark.parametrize("kind", ["csv", "xlsx", "ods"])
def test_a_list_survives_libreoffice(prepare, kind):
    labels = ("007", "true", "1.50")
    rows = [{"prompt": row["text"], "completion": row["label"], "id": "0012"} for row in tickets(labels)]
    write_csv("rows.csv", rows)
    write_csv("list.csv", [line(rows[n], "accept", protected_in_csv(labels[n - 1])) for n in range(3)])
    profile = f"-env:UserInstallation={Path('profile').resolve().as_uri()}"
    subprocess.run(["soffice", profile, "--convert-to", kind, "--outdir", "saved", "list.csv"], check=True)
    if kind == "csv":
        assert read_csv("saved/list.csv")[0]["completion"] == "7"

    data = prepare(None, "dataset.path=rows.csv", f"dataset.corrections=saved/list.{kind}")

    by_hand = [rows[n] | {"completion": labels[n - 1]} for n in range(3)]
    assert data.digest == prepare(by_hand + rows[3:]).digest
    assert data.warnings == ()
