"""Reads plain text. Each row is a document: the whole file, a line or a paragraph."""

from __future__ import annotations

import itertools

from recipes.data.readers.data_file import DataFile, Records

# A longer document is cut into several, so that a corpus in one file is never in memory at once.
_MAX_DOCUMENT_LENGTH = 1_000_000
# Lines this long on average, with no blank lines between them, are articles rather than paragraphs.
_ARTICLE_LENGTH = 1000
_END_OF_FILE = ""  # no line is empty, since each has its line end


def read_text(file: DataFile) -> Records:
    """Yield a {"text": ...} row for each document in a text file, with the line that the document starts on."""
    unit = _document_unit(file)
    line_number = 1
    document_lines: list[str] = []
    document_length = 0
    start_line_number = 1

    for line in itertools.chain(file.lines(_MAX_DOCUMENT_LENGTH), [_END_OF_FILE]):
        is_blank = not line.strip()
        if unit == "file" or not is_blank:
            if not document_lines:
                start_line_number = line_number
            document_lines.append(line)
            document_length += len(line)

        ends_unit = unit == "line" or (unit == "paragraph" and is_blank)
        if ends_unit or line == _END_OF_FILE or document_length >= _MAX_DOCUMENT_LENGTH:
            document = "".join(document_lines)
            if unit != "file":
                document = document.removesuffix("\n")
            if document.strip():
                yield f"line {start_line_number}", {"text": document}
            elif unit == "line" and file.keeps_every_row and line != _END_OF_FILE:
                yield f"line {line_number}", {"text": ""}
            document_lines = []
            document_length = 0

        if line.endswith("\n"):  # a very long line comes in several pieces
            line_number += 1


def _document_unit(file: DataFile) -> str:
    """Return what makes one document of a file: "file", "line" or "paragraph".

    With `dataset.documents=auto` it is the whole file, unless the file's lines are long and none of them is blank.
    """
    if file.config.documents != "auto":
        return file.config.documents

    lines = file.text_head.strip().split("\n")
    are_long = len(file.text_head) > _ARTICLE_LENGTH * len(lines)
    if len(lines) > 1 and are_long and all(line.strip() for line in lines):
        file.note("each line is read as a document. dataset.documents=file joins them")
        return "line"
    return "file"
