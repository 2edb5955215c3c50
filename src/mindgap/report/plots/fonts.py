"""Installed fonts for the letters in users' names that the usual font lacks."""

from functools import cache

from matplotlib import get_cachedir
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.patheffects import Normal
from matplotlib.text import Text

from mindgap.support.console import notice


def cover_letters(figure: Figure) -> None:
    texts = figure.findobj(Text)
    letters = frozenset(letter for text in texts for letter in text.get_text() if letter.isprintable())
    missing = letters - _among(findfont(FontProperties()), letters)
    for text in (text for text in texts if not missing.isdisjoint(text.get_text())):
        text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *_fallbacks(missing)])))
        # Drawn as outlines: matplotlib embeds an OpenType font such as Noto CJK as if TrueType, and PDFs show nothing.
        text.set_path_effects([Normal()])


def _among(font_file: str, letters: frozenset[str]) -> frozenset[str]:
    font = get_font(font_file)
    return frozenset(letter for letter in letters if font.get_char_index(ord(letter)))


@cache
def _fallbacks(missing: frozenset[str]) -> list[str]:
    # Last Resort has a box for every letter.
    upright = [f for f in fontManager.ttflist if (f.style, f.weight) == ("normal", 400) and "Last Resort" not in f.name]
    upright.sort(key=lambda font: ("Sans" not in font.name, "Mono" in font.name, font.name))
    by_file = {file: _among(file, missing) for file in {font.fname for font in upright}}
    families = []
    while missing:
        best = max(upright, key=lambda font: len(by_file[font.fname] & missing))
        if not by_file[best.fname] & missing:
            notice(
                f"No installed font has {' '.join(sorted(missing)[:5])}, so figures show boxes there. "
                f"Install one, such as Noto Sans, and delete the font list in {get_cachedir()}."
            )
            break
        families.append(best.name)
        missing -= by_file[best.fname]
    return families
