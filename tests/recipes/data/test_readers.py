"""Every kind of file gives the same rows, and a damaged file gives a message with its place."""

import csv
import functools
import gzip
import io
import json
from pathlib import Path

import openpyxl
import pandas
import pytest
from datasets import ClassLabel, Dataset, DatasetDict
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recipes import UserError
from recipes.config.compose import compose
from recipes.data.limits import MAX_CHARACTERS
from recipes.data.readers.hub import cached_files
from recipes.data.readers.source import Source
from tests.support.tiny import write_rows

pytestmark = pytest.mark.quick
ROWS = [{"question": "007", "answer": "NA"}, {"question": 'Say "é",\nplease', "answer": "a\u2028b; null"}]
FRAME = pandas.DataFrame(ROWS)
CSV = FRAME.to_csv(index=False)
seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
texts = st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from(",;|\t\n\"'{}[]\\ "), min_size=1)
tables = st.lists(st.fixed_dictionaries({"question": texts.filter(str.strip), "answer": texts}), min_size=1, max_size=5)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])


@functools.cache
def config_of(*overrides):
    return compose("sft", overrides).dataset


def rows_of(path, *overrides, key="dataset.path"):
    """Return the rows that a path gives under some config overrides. Raise `UserError` at a broken row."""
    rows = []
    for origin, values in Source(key, config_of(*overrides).model_copy(update={"path": str(path)})).rows():
        if isinstance(values, Exception):
            raise UserError(f"{origin}: {values}")
        rows.append(values)
    return rows


def workbook(path, **sheets):
    """Write an .xlsx file with a sheet for each keyword, whose value is the sheet's lines."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, lines in sheets.items():
        sheet = book.create_sheet(name)
        for line in lines:
            sheet.append(line)
    book.save(path)


LINES = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
WRITERS = {
    "a.json": lambda path: path.write_text(json.dumps(ROWS), "utf-8-sig"),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "data": ROWS})),
    "a.jsonl": lambda path: write_rows(path, ROWS),
    "lines.json": lambda path: write_rows(path, ROWS),
    "lines.txt": lambda path: write_rows(path, ROWS),
    "lines.csv": lambda path: write_rows(path, ROWS),
    "no_suffix": lambda path: write_rows(path, ROWS),
    "pretty.jsonl": lambda path: path.write_text("\n\n".join(json.dumps(row, indent=2) for row in ROWS)),
    "a.csv": lambda path: path.write_text(CSV),
    "excel.CSV": lambda path: FRAME.to_csv(path, index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
    "titled.csv": lambda path: path.write_text(f"Our questions,\n,\n{CSV}\n,\n"),
    "titled.txt": lambda path: path.write_text(f"Our questions\n\n{CSV}"),
    "columns.json": FRAME.to_json,
    "a.tsv": lambda path: FRAME.to_csv(path, index=False, sep="\t"),
    "unicode.txt": lambda path: FRAME.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "a.csv.gz": lambda path: path.write_bytes(gzip.compress(CSV.encode())),
    "gzip.jsonl": lambda path: path.write_bytes(gzip.compress(json.dumps(ROWS).encode())),
    "a.xlsx": lambda path: workbook(path, Notes=[["Read me"]], Rows=[["Our questions"], [], *LINES, []]),
    "workbook.csv": lambda path: workbook(path, Rows=LINES),
    "a.parquet": FRAME.to_parquet,
    "parquet.json": FRAME.to_parquet,
    "a.arrow": FRAME.to_feather,
    "saved": lambda path: Dataset.from_list(ROWS).save_to_disk(path),
    "splits": lambda path: DatasetDict(train=Dataset.from_list(ROWS), test=Dataset.from_list(ROWS)).save_to_disk(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_container_gives_the_same_rows(name):
    WRITERS[name](Path(name))
    assert rows_of(name) == ROWS


@seeded
@given(tables, encodings, st.sampled_from([None, 2]), st.sampled_from(["array", "\n", "\r\n", "\n\n"]), st.booleans())
def test_json_comes_back_however_it_was_saved(rows, encoding, indent, between, escaped):
    dump = functools.partial(json.dumps, indent=indent, ensure_ascii=escaped)
    text = dump(rows) if between == "array" else between.join(dump(row) for row in rows)
    Path("a.jsonl").write_bytes(text.encode(encoding))
    assert rows_of("a.jsonl") == rows


@seeded
@given(tables, encodings, st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]), st.booleans(), st.booleans())
def test_a_table_comes_back_however_it_was_saved(rows, encoding, separator, newline, quotes_all, has_title):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=newline, quoting=int(quotes_all))
    if has_title:
        writer.writerows([["Title"], []])
    writer.writerow(LINES[0])
    writer.writerows([row["question"], row["answer"]] for row in rows)
    Path("a.csv").write_bytes(text.getvalue().encode(encoding))
    assert rows_of("a.csv") == rows


@seeded
@given(st.sampled_from(list(WRITERS)[:-2]), st.integers(0, 6000), st.integers(0, 40), st.binary(max_size=4))
def test_a_damaged_file_never_gives_a_traceback(name, at, lost, added):
    file = Path(name)
    WRITERS[name](file)
    content = file.read_bytes()
    at %= len(content)
    file.write_bytes(content[:at] + added + content[at + lost :])
    try:
        outcome = [isinstance(row, dict) for row in rows_of(name)]
    except UserError as error:
        outcome = [name in str(error)]
    assert all(outcome)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Où est le café? Ça coûte 5 € près de l\u2019hôtel"),
        ("cp1251", "Где находится ближайшая станция метро?"),
    ],
)
def test_a_windows_code_page_is_recognised(encoding, text):
    Path("a.csv").write_bytes(f"question,answer\r\n{text},{text}\r\n".encode(encoding))
    assert rows_of("a.csv") == rows_of("a.csv", f"dataset.encoding={encoding}") == [{"question": text, "answer": text}]


@pytest.mark.parametrize("header", ["text", "prompt", "Question", "completion", "Review"])
def test_the_header_of_a_single_column_is_not_taken_for_a_title(header):
    cells = ["Near the station, on the left.", "hi, hi", "It is, ten euros.", "You are, welcome."]
    Path("a.tsv").write_text("\n".join([header, *cells]))
    Path("a.tsv.gz").write_bytes(gzip.compress(Path("a.tsv").read_bytes()))
    assert rows_of("a.tsv") == rows_of("a.tsv.gz") == [{header: cell} for cell in cells]


@pytest.mark.parametrize("header", ["text", "prompt", "completion"])
def test_unquoted_commas_under_a_single_known_header_are_refused(header):
    Path("a.csv").write_text(f"{header}\nNear the station, on the left.\nIt is, ten euros.\nYou are, welcome.\n")
    with pytest.raises(UserError, match="line 2: it has 2 cells, but the header has 1"):
        rows_of("a.csv")


def test_overrides_settle_what_a_file_does_not_say():
    Path("a.csv").write_text("a,b:c\nd:e\n")
    named = rows_of("a.csv", "dataset.separator=:", "dataset.header=[question,answer]")
    assert named == [{"question": "a,b", "answer": "c"}, {"question": "d", "answer": "e"}]
    workbook("a.xlsx", One=LINES[:2], Two=LINES)
    assert rows_of("a.xlsx", "dataset.sheet=Two") == ROWS
    Path("a.txt").write_bytes(b"one\r\ntwo\r\n\r\nthree")
    documents = {
        by: [row["text"] for row in rows_of("a.txt", f"dataset.documents={by}")] for by in ("file", "line", "paragraph")
    }
    assert documents == {
        "file": ["one\ntwo\n\nthree"],
        "line": ["one", "two", "three"],
        "paragraph": ["one\ntwo", "three"],
    }


@pytest.mark.parametrize("table", [ROWS, FRAME, Dataset.from_list(ROWS)], ids=type)
def test_tables_in_memory_give_the_same_rows(table):
    assert [row.values for row in Source("dataset=", config_of(), table=table).rows()] == ROWS


@pytest.mark.parametrize("path", ["data", "data/*.jsonl"])
def test_a_folder_or_glob_is_read_in_order_without_hidden_files(path):
    for name, rows in {"b": ROWS[1:], "a": ROWS[:1], ".ipynb_checkpoints/a": ROWS}.items():
        write_rows(Path(f"data/{name}.jsonl"), rows)
    assert rows_of(path) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": }\n', "a.jsonl, line 3.*not valid JSON"),
        ("a.txt", b'{"text": }\n{"text": "a"}\n', "a.txt, line 1.*not valid JSON"),
        ("a.json", b"[1]", "a.json, .*row 1.* not a row"),
        ("a.json", b"[" * 100_000, "nested"),
        ("a.jsonl", b'{"text": "' + b"a" * 3 * MAX_CHARACTERS, "longer than"),
        ("a.csv", b'question,answer\n"1\n1",2\n1,2,3\n', "a.csv, line 4.* 3 cells"),
        ("a.csv", b'question,answer\n"1,2\n3,4\n', "a.csv, line 2.*Lines 2 to 3"),
        ("a.parquet", b"PAR1 and no more", "Parquet"),
        ("a.pdf", b"%PDF-1.7", "is a PDF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_its_place(name, content, expected):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=expected):
        rows_of(name)


def test_a_missing_file_is_answered_with_the_closest_name():
    write_rows(Path("data/train.jsonl"), ROWS)
    with pytest.raises(UserError, match=r"Did you mean data/train\.jsonl"):
        rows_of("data/train.json")


@pytest.mark.parametrize("path", ["data", "data/*.jsonl", "*/*"])
def test_the_test_rows_of_a_folder_or_a_glob_are_not_trained_on(path):
    write_rows(Path("data/train.jsonl"), ROWS[:1])
    write_rows(Path("data/test-0.jsonl"), ROWS[1:])
    Path("data/LICENSE.txt").write_text("Free")
    assert rows_of(path) == ROWS[:1]
    assert rows_of(path, key="dataset.eval_path") == ROWS[1:]
    assert rows_of(path, "dataset.split=all") == ROWS[::-1]


@pytest.mark.parametrize("max_rows", ["null", "1"], ids=["whole", "streamed"])
def test_a_hub_dataset_gives_its_classes_by_name_and_only_its_split_is_read(max_rows, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    rows = Dataset.from_list([{"text": "red", "label": 1}]).cast_column("label", ClassLabel(names=["sun", "moon"]))
    Path("owner/name").mkdir(parents=True)
    rows.to_parquet("owner/name/train.parquet")
    Path("owner/name/test.parquet").write_text("This would fail if it were read.")
    (file,) = cached_files("owner/name", config_of(f"dataset.max_rows={max_rows}"), held_out=False)
    assert rows_of(file) == [{"text": "red", "label": "moon"}]


@pytest.mark.parametrize(("max_rows", "count"), [("null", 2), ("1", 1)], ids=["whole", "streamed"])
def test_a_hub_dataset_is_fetched_once(max_rows, count, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    config = compose("sft", [f"dataset.max_rows={max_rows}"]).dataset
    source = write_rows(Path("owner/name/train.jsonl"), ROWS)  # `datasets` takes a folder for a repository

    def fetched():
        files = cached_files("owner/name", config, held_out=False)
        return [row for file in files for row in rows_of(file)]

    assert fetched() == ROWS[:count]
    source.unlink()
    assert fetched() == ROWS[:count]


CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]


@pytest.mark.parametrize(
    ("stored", "rows"),
    [
        ({"id": [1, 2], "text": ["a", "b"]}, [{"id": 1, "text": "a"}, {"id": 2, "text": "b"}]),
        ({"messages": [CHAT, CHAT]}, [{"messages": CHAT}] * 2),
        ({"conversations": [{"messages": CHAT}] * 2}, [{"messages": CHAT}] * 2),
        ({"messages": CHAT}, [{"messages": CHAT}]),
    ],
)
def test_one_object_may_be_a_table_or_a_row(stored, rows):
    assert rows_of(write_rows(Path("a.json"), [stored])) == rows


@pytest.mark.parametrize("separator", ",;\t")
def test_a_table_inside_a_cell_does_not_choose_the_separator(separator):
    rows = [["Compare them", "Here:\n| a | b |\n| - | - |\n| 1 | 2 |\n| 3 | 4 |"]] * 2
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    assert [list(row.values()) for row in rows_of("a.csv", "dataset.header=[question,answer]")] == rows


@pytest.mark.parametrize("separator", ";\t|")
def test_commas_in_every_cell_do_not_choose_the_separator(separator):
    Path("a.csv").write_text(f"question{separator}answer\n" + f"a, b, c, d{separator}1, 2, 3\n" * 9)
    assert rows_of("a.csv") == [{"question": "a, b, c, d", "answer": "1, 2, 3"}] * 9


def test_utf8_stays_utf8_whatever_it_begins_with_and_a_damaged_byte_is_told():
    Path("a.csv").write_bytes("BMW,ça coûte très cher\n".encode() * 3)
    assert rows_of("a.csv", "dataset.header=[question,answer]")[0]["answer"] == "ça coûte très cher"
    Path("a.csv").write_bytes("question,answer\nOù,ça coûte très cher\n".encode() + b"caf\xe9,x\n")
    source = Source("dataset.path", config_of("dataset.path=a.csv"))
    list(source.rows())
    (remark,) = source.remarks
    assert "read as cp1252" in remark.text
    assert "OÃ¹" in remark.text
    assert remark.is_warning
    assert rows_of("a.csv", "dataset.encoding=utf-8")[0]["question"] == "Où"
