"""Input is refused as soon as it passes a limit. Each file is damaged further on, so reading too far would show."""

import gzip
from pathlib import Path

import pytest

from recipes import UserError
from recipes.data.limits import MAX_CHARACTERS
from tests.support.tiny import EXAMPLES

pytestmark = pytest.mark.quick
HEADER = b"prompt,completion\n"
ROW = b"red,cat\n"
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def cut_short(name, start, filler):
    """Write a gzip file that repeats `filler` far past the limit and lacks its end. Return a setting to read it."""
    content = start + filler * (3 * MAX_CHARACTERS // len(filler))
    Path(f"{name}.gz").write_bytes(gzip.compress(content, compresslevel=1)[:-20])
    return f"dataset.path={name}.gz"


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("one-cell.csv", HEADER + ROW + b"red,", b"a"),
        ("many-cells.csv", HEADER + ROW, b"abcdefg,"),
        ("many-lines.csv", HEADER + ROW, b'"' + b"a" * 99 + b'\n",'),
        ("a.tsv", b"prompt\tcompletion\nred\tcat\nred\t", b"a"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "', b"a"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_row_that_is_too_long_is_refused_by_its_line(prepare, name, start, filler):
    with pytest.raises(UserError, match=r"line 3.*longer than 16,000,000 characters"):
        prepare(None, cut_short(name, start, filler))


def test_a_line_that_is_too_long_is_skipped_whole_and_counts_as_one(prepare):
    half = b"a" * (MAX_CHARACTERS // 2 + 9)
    Path("a.csv").write_bytes(HEADER + half + b"," + half + b",b\n" + ROW + b"sun\n")
    data = prepare(None, "dataset.path=a.csv", "dataset.skip_broken=true")
    assert (data.audit.rows_read, data.audit.rows_kept) == (3, 1)
    assert "line 4" in " ".join(data.warnings + data.notes)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("name", "start", "filler", "line"),
    [
        ("a.jsonl", b"", b"\n", 1),
        ("a.jsonl", b'{"text": "a"}\n', b" \r\n", 2),
        ("a.jsonl", b'{"text": }\n', b"\n", 2),
        ("a.csv", b"", b"\n", 1),
        ("a.csv", HEADER + ROW, b",\n", 3),
        ("a.txt", b"red\ncat\n", b"\n", 3),
    ],
)
def test_endless_blank_lines_are_refused_from_where_they_begin(prepare, name, start, filler, line):
    with pytest.raises(UserError, match=f"line {line}: from there on, more than 16,000,000 characters are blank"):
        prepare(None, cut_short(name, start, filler))


def test_the_empty_rows_of_a_whole_excel_sheet_are_passed_over(prepare):
    Path("a.csv").write_bytes(HEADER + ROW + b",,,\r\n" * 1_048_000 + b"sun,dog\n")
    assert prepare(None, "dataset.path=a.csv").audit.rows_kept == 2


@pytest.mark.slow
@pytest.mark.parametrize("when", ["true", "'salt' in messages[0].content"], ids=["always", "for one row"])
def test_a_template_that_never_ends_is_stopped_at_its_line(prepare, when):
    messages = "{% for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    Path("t.jinja").write_text(f"{messages}\n{{% if {when} %}}\n{LOOPS}\n{{% endif %}}")
    with pytest.raises(UserError, match="ran for over 2 s on one chat, and was at its line 3"):
        prepare(EXAMPLES, "model.chat_template=t.jinja", "dataset.skip_broken=true")
