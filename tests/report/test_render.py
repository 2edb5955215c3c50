"""Every kind of page element, in every form."""

from html import unescape

from mindgap.metrics.glossary import Term
from mindgap.report import render
from mindgap.report.page import Bullets, Card, Gallery, Heading, Paragraph, Picture, Table, Title, Verdict

TEXTS = [f"<i>{number:02}[b]" for number in range(22)]


def every_element():
    text = iter(TEXTS).__next__
    return [
        Title(text(), text()),
        Heading(text()),
        Paragraph(text()),
        Bullets([text()], text()),
        Table(text(), [{text(): text()}], text(), [Term(text(), text())]),
        Gallery(text(), text(), [Card(b"png", text(), text(), text())]),
        Verdict(text(), text(), [text()], [text()], picture=Picture(b"png", text(), stem="figures/one")),
    ]


def test_every_text_appears_and_stays_text(capsys):
    page = every_element()
    html, markdown = render.html(TEXTS[0], page), render.markdown(page)
    render.show(page)
    assert "<i>" not in html + markdown
    assert all(text in unescape(html) and text in markdown.replace("\\", "") for text in TEXTS)
    shown = capsys.readouterr().out
    assert [text for text in TEXTS if text not in shown] == TEXTS[-1:]  # the picture's caption


def test_a_table_has_the_same_cells_in_every_form(capsys):
    table = Table("T", [{"name": "a_b", "n": "1"}, {"name": "c", "why": "50%"}], text_columns=["why"])
    assert "| name | n | why |\n| --- | --- | --- |\n| a_b | 1 | – |\n| c | – | 50% |" in render.markdown([table])
    assert all(line in render.latex({"t": table}) for line in ("{lrl}", r"a\_b & 1 & -- \\", r"c & -- & 50\% \\"))
    render.show([table.select_columns(["name", "why"])])
    assert capsys.readouterr().out == "\nT\nname why\n a_b   –\n   c 50%\n"
