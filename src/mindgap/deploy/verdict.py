"""The object that `mindgap.check`, `mindgap.compare` and `mindgap.repair` return."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mindgap.deploy.gate.check_json import judgement_to_json
from mindgap.deploy.gate.judgement import EXIT_PASSED, Judgement
from mindgap.deploy.gate.pages import markdown_page, show_judgement


@dataclass(frozen=True)
class Verdict:
    r"""Whether a new model is fit to replace an old one, and why. It is true if it `passed`.

    You get one from `mindgap.check`, `mindgap.compare` or `mindgap.repair`.

    Attributes:
        folder: The folder that holds `check.html`, `check.md` and `check.json`, or None if they were not written.

    Example:
        ```python
        import pandas as pd

        import mindgap

        old = pd.DataFrame({"label": ["cat", "dog"] * 200, "prediction": ["cat", "dog"] * 195 + ["dog"] * 10})
        new = old.assign(prediction=["dog"] * 60 + ["cat", "dog"] * 170)
        verdict = mindgap.compare(old, new)
        if not verdict:
            print(verdict.verdict, *verdict.reasons, sep="\n")
        ```
    """

    _judgement: Judgement
    folder: Path | None

    @property
    def verdict(self) -> Literal["PASSED", "FAILED", "UNDECIDED"]:
        """The verdict in one word."""
        return self._judgement.verdict

    @property
    def passed(self) -> bool:
        """Whether the verdict is PASSED, or is UNDECIDED and you gave `allow_undecided=True`."""
        return self.exit_code == EXIT_PASSED

    @property
    def exit_code(self) -> int:
        """The command's exit code: 0 if it `passed`, 1 if it failed and 3 if it is undecided."""
        return self._judgement.exit_code

    @property
    def reasons(self) -> list[str]:
        """A message for each reason why the new model failed, or why the verdict is undecided. A pass has none."""
        return list(self._judgement.reasons)

    @property
    def details(self) -> dict[str, Any]:
        """Every limit, statistic and note, as in `check.json`."""
        return judgement_to_json(self._judgement)

    @property
    def markdown(self) -> str:
        """The text of `check.md`, which fits a pull-request comment."""
        return markdown_page(self._judgement)

    def show(self) -> None:
        """Print the verdict and its main tables, as the command does."""
        show_judgement(self._judgement)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"Verdict({self._judgement.headline!r})"

    def _repr_markdown_(self) -> str:
        return self.markdown
