import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindgap import UserError
from mindgap.support.numbers import read_numbers
from mindgap.support.spreadsheet import find_matching_columns, read_sheet, read_text

WESTERN = ["café", "thé", "Größe", "œuf", "5 €", "São João", "å", "a\xa0b", "Ærø", "É", "20°", "ÄÖÜ", "“x” – y", "cat"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32", "utf-16-le", "utf-16-be"])
def test_short_files_are_read_right(encoding, tmp_path):
    words = WESTERN + ([] if encoding == "cp1252" else ["猫", "кошка", "🐱", "Łódź"])
    if encoding.endswith("e"):  # with no mark, only Latin-1 is read
        words = [word for word in words if max(word) <= "\xff"]
    for first, second in zip(words, words[1:] + words[:1], strict=True):
        for text in (first, f"{first}\n{second}\n", f"path;label\n{first}/1.png;{second}\n"):
            (tmp_path / "file").write_bytes(text.replace("\n", "\r\n").encode(encoding))
            assert read_text(tmp_path / "file") == text


def test_an_accent_far_into_a_file(tmp_path):
    (tmp_path / "file").write_bytes(b"a,b\n" * 9999 + "thé".encode("cp1252"))
    assert read_text(tmp_path / "file").endswith("\nthé")


def test_what_is_no_text(tmp_path):
    (tmp_path / "bytes").write_bytes(b"a\x81\x8d")
    with zipfile.ZipFile(tmp_path / "workbook", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("xl/sheet1.xml"), str(list(range(999))), zipfile.ZIP_DEFLATED)
    for name in ("bytes", "workbook"):
        with pytest.raises(UserError, match=r"workbook .* Save it as CSV in UTF-8"):
            read_text(tmp_path / name)


def under(headings, path):
    return read_sheet(path, lambda cells: cells == headings)


def test_the_surest_heading_decides():
    headings, patterns = ["Image ID", "File-Name", "id"], ["file_name", ".*id"]
    assert (
        find_matching_columns(headings, patterns),
        find_matching_columns(headings, patterns, taken={"file_name"}),
    ) == ([1], [0, 2])
    assert find_matching_columns(headings, ["file"]) == []


@pytest.mark.parametrize(
    ("text", "headings"),
    [
        ("Title\nBild;Tier\n#1;cat\n", ["Bild", "Tier"]),
        ("Title;\n#1;cat\n", ["1", "2"]),
        ("Title\n#1   cat\n", ["1", "2"]),
    ],
)
def test_without_a_known_header_the_first_key_starts_the_table(text, headings, tmp_path):
    (tmp_path / "file").write_text(text)
    sheet = read_sheet(tmp_path / "file", lambda _: False, lambda cell: cell == "#1")
    assert (sheet.headings, sheet.cells.to_numpy().tolist()) == (headings, [["#1", "cat"]])
    assert under(["a", "b"], tmp_path / "file") is None


def test_rows_know_their_lines(tmp_path):
    (tmp_path / "file").write_text('Title\na,b\n\n1,"two\nlines"\n,\na,b\n2\n3,NA,,\n')
    cells = under(["a", "b"], tmp_path / "file").cells
    assert cells.T.to_dict("list") == {4: ["1", "two\nlines"], 8: ["2", ""], 9: ["3", "NA"]}


def numbers(text, delimiter):
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch) / "file").write_text(f"step{delimiter}score\n{text}", "utf-8")
        sheet = under(["step", "score"], path)
    return read_numbers(sheet, sheet.cells, [0], 100).to_numpy().tolist()


@given(
    st.lists(st.tuples(st.integers(0, 5_000_000), st.integers(0, 99_999)), min_size=1, max_size=6),
    st.sampled_from([",.", ".,", " ,", "'.", "\u202f,"]),
    st.sampled_from(["d", ",d", ".3f", ",.1f"]),
)
def test_one_rule_reads_the_whole_file(rows, marks, form):
    text = "".join(f"{step:{form}};{score / 1000:.3f}\n" for step, score in [*rows, (1, 500)])
    found = numbers(text.translate(str.maketrans(",.", marks)), ";")
    assert found[:-1] == [[step, pytest.approx(score / 1000)] for step, score in rows]


@pytest.mark.parametrize(
    ("text", "delimiter", "steps"),
    [("500.000,90.5\n", ",", [500]), ("500;90\n1.000;80\n", ";", [500, 1000]), ("1.250\t90\n", "\t", [1250])],
)
def test_steps_beside_whole_scores(text, delimiter, steps):
    assert [row[0] for row in numbers(text, delimiter)] == steps


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1\t0.5\n2\t0,5\n3\t0.25\n", "line 3: .* does not fit"),
        ("1.000\t90\n", "decimals or thousands"),
        ("1.5\t9\n", "whole"),
    ],
)
def test_numbers_that_fit_no_rule_or_two(text, cause):
    with pytest.raises(UserError, match=cause):
        numbers(text, "\t")


@pytest.mark.parametrize("text", ["500.000,90\n", "1.000;90\n", "1,000;90\n"])
def test_the_delimiter_does_not_settle_the_decimal_mark(text):
    with pytest.raises(UserError, match=r"line 2: .* decimals or thousands"):
        numbers(text, text[-4])


def test_a_row_of_1_and_2_is_no_header(tmp_path):
    (tmp_path / "file").write_text("0,1\n1,2\n2,0\n")
    assert read_sheet(tmp_path / "file", lambda _: False, str.isdigit).cells[0].tolist() == ["0", "1", "2"]


def test_an_open_quote_swallows_no_rows(tmp_path):
    (tmp_path / "list.csv").write_text('a,b\n1,x\n2,"y\n3,z\n')
    with pytest.raises(UserError, match="quote in line 3 is never closed"):
        under(["a", "b"], tmp_path / "list.csv")
