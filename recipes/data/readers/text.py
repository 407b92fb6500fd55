"""Plain text. A row is a document: the whole file, a line or a paragraph."""

from __future__ import annotations

import itertools

from recipes.data.readers.data_file import DataFile, Records

# A longer document becomes several, so that a corpus in one file is never in memory at once.
_PIECE = 1_000_000
# Lines this long, with no blank ones between them, are articles rather than paragraphs.
_ARTICLE = 1000


def read_text(file: DataFile) -> Records:
    unit = file.config.documents
    if unit == "auto":
        lines = file.text_head.strip().split("\n")
        are_articles = len(lines) > 1 and all(map(str.strip, lines)) and len(file.text_head) > _ARTICLE * len(lines)
        unit = "line" if are_articles else "file"
        if are_articles:
            file.note("each line is read as a document. dataset.documents=file joins them")

    parts: list[str] = []
    size, first, number = 0, 1, 1
    for line in itertools.chain(file.lines(_PIECE), [""]):
        if line.strip() or unit == "file":
            first = first if parts else number
            parts.append(line)
            size += len(line)
        if not line or size >= _PIECE or unit == "line" or (unit == "paragraph" and not line.strip()):
            if (document := "".join(parts)).strip():
                yield f"line {first}", {"text": document if unit == "file" else document.removesuffix("\n")}
            elif line and unit == "line" and file.keeps_every_row:
                yield f"line {number}", {"text": ""}
            parts, size = [], 0
        number += line.endswith("\n")
