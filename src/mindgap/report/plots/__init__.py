"""Matplotlib figures for reports and for single runs. This module exports the shared style and a run's own figures."""

from mindgap.report.plots.accuracy import accuracy_figure
from mindgap.report.plots.measures import measures_figure
from mindgap.report.plots.style import COLOURS, escape_math, line_style, save, style_panel

__all__ = ["COLOURS", "accuracy_figure", "escape_math", "line_style", "measures_figure", "save", "style_panel"]
