"""Find fonts for characters that matplotlib's default font lacks, such as those of a Chinese class name."""

from functools import cache

from matplotlib import get_cachedir
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.patheffects import Normal
from matplotlib.text import Text

from mindgap.support.console import notice

_REGULAR_WEIGHT = 400
_MAX_CHARACTERS_IN_NOTICE = 5


def add_fallback_fonts(figure: Figure) -> None:
    """Give each text in the figure the installed fonts that it needs for characters that the default font lacks."""
    texts = figure.findobj(Text)
    characters = frozenset(character for text in texts for character in text.get_text() if character.isprintable())
    missing = characters - _characters_in_font(findfont(FontProperties()), characters)
    for text in texts:
        if missing.isdisjoint(text.get_text()):
            continue
        families = [*text.get_fontfamily(), *_choose_fallback_families(missing)]
        text.set_fontfamily(list(dict.fromkeys(families)))
        # A path effect makes matplotlib draw the text as outlines. Otherwise it would embed an OpenType font such as
        # Noto CJK as if it were TrueType, and the PDF would show nothing.
        text.set_path_effects([Normal()])


def _characters_in_font(font_file: str, characters: frozenset[str]) -> frozenset[str]:
    """Return those of the characters that a font has."""
    font = get_font(font_file)
    return frozenset(character for character in characters if font.get_char_index(ord(character)))


@cache
def _choose_fallback_families(missing: frozenset[str]) -> list[str]:
    """Return a few installed font families that together have the missing characters.

    If no font has some character, a notice says so. The cache keeps that notice from being repeated.
    """
    fonts = [
        font
        for font in fontManager.ttflist
        # The font Last Resort claims every character, but draws each as a box.
        if font.style == "normal" and font.weight == _REGULAR_WEIGHT and "Last Resort" not in font.name
    ]
    fonts.sort(key=lambda font: ("Sans" not in font.name, "Mono" in font.name, font.name))  # the first one wins a tie
    characters_by_file = {file: _characters_in_font(file, missing) for file in {font.fname for font in fonts}}

    families = []
    while missing:
        best_font = max(fonts, key=lambda font: len(characters_by_file[font.fname] & missing))
        covered = characters_by_file[best_font.fname] & missing
        if not covered:
            examples = " ".join(sorted(missing)[:_MAX_CHARACTERS_IN_NOTICE])
            notice(
                f"No installed font has {examples}, so figures show boxes there. "
                f"Install one, such as Noto Sans, and delete the font list in {get_cachedir()}."
            )
            break
        families.append(best_font.name)
        missing -= covered
    return families
