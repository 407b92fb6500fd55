"""A workbook's cells are read as the sheet shows them, in each kind of file."""

import csv
import datetime
import shutil
import subprocess
import zipfile
from pathlib import Path

import openpyxl
import pytest
import xlwt

from recipes.config.compose import compose
from recipes.data.readers.sheets.number_formats import format_cell
from recipes.data.readers.source import Source
from tests.support.commands import answer, refusal

pytestmark = pytest.mark.quick
MOMENT = datetime.datetime(2024, 1, 2, 13, 5, 9)
SHOWN = [
    (1.5, "0.00", "1.50"),
    (2.675, "0.00", "2.68"),
    (0.125, "0.00", "0.13"),
    (-2.5, "0", "-3"),
    (-0.001, "0.00", "0.00"),
    (0.5, "#.0#", ".5"),
    (7, "00000", "00007"),
    (12345, "000-000", "012-345"),
    (5551234567, "(000) 000-0000", "(555) 123-4567"),
    (1234567, "[<=9999999]###-####;(###) ###-####", "123-4567"),
    (1234567.891, "#,##0.00", "1,234,567.89"),
    (1234567, '0.0,," M"', "1.2 M"),
    (-1234.5, '"$"#,##0.00', "-$1,234.50"),
    (-1234.5, "#,##0.00_);[Red](#,##0.00)", "(1,234.50)"),
    (0, '0;-0;"none"', "none"),
    (3, "0.00 [$€-1]", "3.00 €"),
    (0.0706, "0.0%", "7.1%"),
    (5, '0 "kg"', "5 kg"),
    (12345, "0.00E+00", "1.23E+04"),
    (0.00009999, "0.0E+0", "1.0E-4"),
    (1.75, "# ?/?", "1 3/4"),
    (0.1 + 0.2, "General", "0.3"),
    (12, "@", "12"),
    ("abc", '"ID-"@', "ID-abc"),
    ("abc", "0.00", "abc"),
    (MOMENT, "d mmm yyyy", "2 Jan 2024"),
    (MOMENT, "dd/mm/yy hh:mm:ss", "02/01/24 13:05:09"),
    (MOMENT, "dddd, mmmm d", "Tuesday, January 2"),
    (MOMENT.time(), "h:mm AM/PM", "1:05 PM"),
    (datetime.timedelta(hours=30, minutes=5), "[h]:mm", "30:05"),
]


def rows_in(name):
    return [row.values for row in Source("dataset.path", compose("sft", [f"dataset.path={name}"]).dataset).rows()]


@pytest.mark.parametrize(("value", "number_format", "text"), SHOWN)
def test_a_value_is_shown_under_its_format(value, number_format, text):
    assert format_cell(value, number_format) == text


def test_a_date_in_the_readers_own_format_is_written_as_iso():
    for number_format in ("mm-dd-yy", 'ggge"年"m', "mmmmm"):
        assert format_cell(datetime.datetime(2024, 1, 2), number_format) == "2024-01-02"
    book = openpyxl.Workbook()
    sheet = book.active
    sheet["A1"] = "text"
    sheet["A2"] = 45293
    sheet["A2"].number_format = "0"
    sheet["A2"]._style.numFmtId = 31
    book.save("a.xlsx")
    assert rows_in("a.xlsx") == [{"text": "2024-01-02"}]


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.skipif(not shutil.which("soffice"), reason="LibreOffice is not installed")
def test_each_kind_of_file_gives_what_libreoffice_shows(tmp_path):
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.append(["prompt", "completion"])
    for number, (value, number_format, _) in enumerate(SHOWN, 2):
        sheet.append([number_format, value])
        sheet.cell(number, 2).number_format = number_format
    book.save("a.xlsx")
    for kind in ("xls", "ods", "csv:Text - txt - csv (StarCalc):44,34,76"):
        profile = f"-env:UserInstallation=file://{tmp_path}/profile"
        subprocess.run(["soffice", profile, "--headless", "--convert-to", kind, "a.xlsx"], check=True, timeout=120)
    with Path("a.csv").open(encoding="utf-8") as file:
        theirs = [row["completion"].strip() for row in csv.DictReader(file)]
    assert theirs == [text for _, _, text in SHOWN]
    for name in ("a.xlsx", "a.xls", "a.ods"):
        assert [row["completion"] for row in rows_in(name)] == theirs, name


def write_xlsx(name):
    """Write a sheet with a formatted number, a hidden row and an error cell, as the next two writers do."""
    book = openpyxl.Workbook()
    sheet = book.active
    for row in (["prompt", "completion"], ["red", 1.5], ["hidden", "sun"], ["blue", "#N/A"]):
        sheet.append(row)
    sheet["B2"].number_format = "0.00"
    sheet.row_dimensions[3].hidden = True
    book.save(name)


def write_xls(name):
    book = xlwt.Workbook()
    sheet = book.add_sheet("Sheet")
    for at, prompt in enumerate(["prompt", "red", "hidden", "blue"]):
        sheet.write(at, 0, prompt)
    sheet.write(0, 1, "completion")
    sheet.write(1, 1, 1.5, xlwt.easyxf(num_format_str="0.00"))
    sheet.write(2, 1, "sun")
    sheet.row(2).hidden = True
    sheet.row(3).set_cell_error(1, "#N/A!")
    book.save(name)


def write_ods(name):
    def row(prompt, completion, cell_attributes="", row_attributes=""):
        cells = (
            f"<t:table-cell><x:p>{prompt}</x:p></t:table-cell><t:table-cell {cell_attributes}><x:p>{completion}</x:p>"
        )
        return f"<t:table-row {row_attributes}>{cells}</t:table-cell></t:table-row>"

    spaces = [f'xmlns:{key}="urn:oasis:names:tc:opendocument:xmlns:{word}:1.0"' for key, word in ODS_NAMESPACES.items()]
    spaces.append('xmlns:c="urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0"')
    rows = row("prompt", "completion") + row("red", "1.50", 'o:value="1.5"')
    rows += row("hidden", "sun", row_attributes='t:visibility="filter"') + row("blue", "#N/A", 'c:value-type="error"')
    rows += '<t:table-row t:number-rows-repeated="1048000"><t:table-cell t:number-columns-repeated="9"/></t:table-row>'
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr("content.xml", f'<o:body {" ".join(spaces)}><t:table t:name="Sheet">{rows}</t:table></o:body>')


ODS_NAMESPACES = {"o": "office", "t": "table", "x": "text"}


@pytest.mark.parametrize(("name", "write"), [("a.xlsx", write_xlsx), ("a.xls", write_xls), ("a.ods", write_ods)])
def test_hidden_rows_and_error_cells_are_not_learnt(tiny_model, name, write):
    write(name)
    arguments = [f"model.name={tiny_model}", f"dataset.path={name}"]
    assert "row 4: completion is the spreadsheet's error #N/A" in refusal("preview", *arguments)
    report = answer("preview", *arguments, "dataset.skip_broken=true")
    assert [row["trained"] for row in report["rows"]] == ["1.50<|im_end|>"]
    assert report["dropped"] == {"hidden in the sheet": 1, "broken": 1}
    as_number = answer("preview", *arguments, "dataset.skip_broken=true", "dataset.completion=[completion:number]")
    assert as_number["rows"][0]["trained"] == '{"completion": 1.5}<|im_end|>'


def test_an_error_that_a_spreadsheet_wrote_into_a_csv_file_is_a_warning(tiny_model):
    Path("a.csv").write_text("prompt,completion\nred,sun\nblue,#REF!\n")
    assert "line 3 has #REF!" in answer("preview", f"model.name={tiny_model}", "dataset.path=a.csv")["warnings"][0]
