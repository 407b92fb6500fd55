import json
from pathlib import Path

import pandas
import pytest
from datasets import Dataset

from recipes import UserError
from recipes.core.compose import compose
from recipes.data.hub_rows import hub_rows
from recipes.data.readers import read, read_table
from tests.support.tiny import write_rows

ROWS = [{"question": "007", "answer": "NA"}, {"question": 'Say "é",\nplease', "answer": "a\u2028b; null"}]
FRAME = pandas.DataFrame(ROWS)


def rows_of(path):
    return [row.values for row in read("dataset.path", str(path), compose("sft").dataset)]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.json", lambda path: path.write_text(json.dumps(ROWS), "utf-8-sig")),
        ("a.jsonl", lambda path: write_rows(path, ROWS)),
        ("lines.json", lambda path: write_rows(path, ROWS)),
        ("pretty.jsonl", lambda path: path.write_text("\n\n".join(json.dumps(row, indent=2) for row in ROWS))),
        ("a.csv", lambda path: FRAME.to_csv(path, index=False)),
        (
            "excel.CSV",
            lambda path: FRAME.to_csv(path, index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
        ),
        ("a.tsv", lambda path: FRAME.to_csv(path, index=False, sep="\t")),
        ("a.parquet", FRAME.to_parquet),
    ],
)
def test_every_container_gives_the_same_rows(name, write):
    write(Path(name))
    assert rows_of(name) == ROWS


@pytest.mark.parametrize("table", [ROWS, FRAME, Dataset.from_list(ROWS)], ids=type)
def test_tables_in_memory_give_the_same_rows(table):
    assert [row.values for row in read_table(table)] == ROWS


@pytest.mark.parametrize("path", ["data", "data/*.jsonl"])
def test_a_folder_or_glob_is_read_in_order_without_hidden_files(path):
    for name, rows in {"b": ROWS[1:], "a": ROWS[:1], ".ipynb_checkpoints/a": ROWS}.items():
        write_rows(Path(f"data/{name}.jsonl"), rows)
    assert rows_of(path) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": }\n', "a.jsonl, line 3, column 7 is not valid JSON"),
        ("a.json", b'["text"]', "a.json, row 1 is not a row"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.csv", b'a,b\n"1\n1",2\n1,2,3\n', "a.csv, line 4 has 3 cells"),
        ("a.csv", b'a,b\n"1,2\n3,4\n', "a.csv, line 2 is not valid CSV"),
        ("a.csv", "a,b\né,1".encode("cp1252"), "not UTF-8"),
        ("a.parquet", b"a,b", "not valid Parquet"),
        ("a.pdf", b"", "Save it as .json"),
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


def test_a_folders_test_rows_are_not_trained_on():
    write_rows(Path("data/train.jsonl"), ROWS[:1])
    write_rows(Path("data/test-0.jsonl"), ROWS[1:])
    Path("data/LICENSE.txt").write_text("Free")
    assert rows_of("data") == ROWS[:1]
    assert [row.values for row in read("dataset.eval_path", "data", compose("sft").dataset)] == ROWS[1:]


@pytest.mark.parametrize(("max_rows", "count"), [("null", 2), ("1", 1)], ids=["whole", "streamed"])
def test_a_hub_dataset_is_fetched_once(max_rows, count, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    config = compose("sft", [f"dataset.max_rows={max_rows}"]).dataset
    source = write_rows(Path("owner/name/train.jsonl"), ROWS)  # `datasets` takes a folder for a repository

    assert list(hub_rows("owner/name", config, held_out=False)) == ROWS[:count]
    source.unlink()
    assert list(hub_rows("owner/name", config, held_out=False)) == ROWS[:count]
