"""The types of the settings' values. Each one carries the words in which a wrong value is refused."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, WrapValidator
from pydantic_core import PydanticCustomError

MAX_IMAGE_SIZE = 1024
_MAX_INTEGER = 2**62  # leaves room in the 64-bit integers of numpy and torch


def must_be(description: str, is_allowed: Callable[[Any], bool] = lambda _: True) -> WrapValidator:
    """Return a validator that says "must be DESCRIPTION" if a value has the wrong type or fails `is_allowed`.

    pydantic's own messages would list one complaint for each member of a union.
    """

    def validate(value: Any, validate_type: Callable[[Any], Any]) -> Any:
        """Return the validated value, or raise the one error."""
        try:
            validated = validate_type(value)
            if is_allowed(validated):
                return validated
        except ValidationError:
            pass
        raise PydanticCustomError("not_allowed", "must be {words}", {"words": description})

    return WrapValidator(validate)


def one_of(*options: str) -> WrapValidator:
    """Return a validator that allows only these strings."""
    return must_be(f"one of {', '.join(options)}", lambda value: value in options)


def is_not_empty(value: Any) -> bool:
    """Return whether a list or a dictionary has any item."""
    return len(value) > 0


def _zeros_come_first(steps: int | list[int] | str) -> bool:
    """Return False for a list of steps that is empty, or in which a task of 0 steps follows a trained one."""
    if not isinstance(steps, list):
        return True
    zero_count = steps.count(0)
    return len(steps) > 0 and not any(steps[:zero_count])


def duration_in_seconds(duration: float | str) -> float:
    """Convert a duration such as 90, "90min" or "2:30:00" to seconds. Text that is no duration gives NaN."""
    if not isinstance(duration, str):
        return duration
    import pandas as pd

    return pd.to_timedelta(duration, errors="coerce").total_seconds()


Flag = Annotated[bool, must_be("true or false")]
Name = Annotated[str | int, must_be("a name")]

PositiveFloat = Annotated[float, must_be("a number above 0", lambda value: 0 < value < math.inf)]
NonNegativeFloat = Annotated[float, must_be("a number ≥ 0", lambda value: 0 <= value < math.inf)]
Fraction = Annotated[float, must_be("a number from 0 to 1", lambda value: 0 <= value <= 1)]
FractionBelowOne = Annotated[float, must_be("a number ≥ 0 and below 1", lambda value: 0 <= value < 1)]
StrictFraction = Annotated[float, must_be("a number between 0 and 1", lambda value: 0 < value < 1)]

NonNegativeInt = Annotated[int, must_be("a whole number ≥ 0", lambda value: 0 <= value <= _MAX_INTEGER)]
PositiveInt = Annotated[int, must_be("a whole number ≥ 1", lambda value: 1 <= value <= _MAX_INTEGER)]
AtLeastTwo = Annotated[int, must_be("a whole number ≥ 2", lambda value: value >= 2)]

ImageSize = Annotated[
    int, must_be(f"a whole number from 1 to {MAX_IMAGE_SIZE}", lambda value: 1 <= value <= MAX_IMAGE_SIZE)
]
InputSize = Annotated[
    ImageSize | Annotated[list[ImageSize], Field(min_length=2, max_length=2)] | None,
    must_be(f"a whole number from 1 to {MAX_IMAGE_SIZE}, or [height,width]"),
]
LayerWidths = Annotated[list[PositiveInt], must_be("a list of widths, such as [400,400]", is_not_empty)]

Steps = Annotated[
    NonNegativeInt | list[NonNegativeInt] | Literal["one_pass"],
    must_be("a whole number, a list of whole numbers in which any 0 comes first, or one_pass", _zeros_come_first),
]
Epochs = Annotated[
    PositiveInt | list[NonNegativeInt],
    must_be("a whole number ≥ 1, or a list of whole numbers in which any 0 comes first", _zeros_come_first),
]
DenseSteps = Annotated[
    NonNegativeInt | list[PositiveInt], must_be("a whole number ≥ 0, or a list of steps such as [3,6,9]")
]
SearchBudget = Annotated[PositiveFloat | None, must_be("a number above 0, or null for no limit")]
Decay = Annotated[FractionBelowOne | Literal["auto"], must_be("a number ≥ 0 and below 1, or auto")]
LossWeights = Annotated[
    list[NonNegativeFloat],
    must_be("two numbers ≥ 0, such as [0.3,0.7]", lambda weights: len(weights) == 2 and any(weights)),
]
Duration = Annotated[
    float | str, must_be("seconds, or a time such as 90min or 2:30:00", lambda value: duration_in_seconds(value) > 0)
]
Angles = Annotated[list[float], must_be("a list of degrees, such as [0,90]", is_not_empty)]
TaskNames = Annotated[list[str | int], must_be("a list of task names, such as [a,b]", is_not_empty)]
ClassOrder = Annotated[
    list[str | int], must_be("a list of class names or numbers, such as [cat,dog] or [1,0]", is_not_empty)
]
TaskSizes = Annotated[list[PositiveInt], must_be("a list of numbers of classes, such as [50,10,10]", is_not_empty)]
ColumnHeadings = Annotated[dict[str, Name], must_be("a heading for each role, such as {path:id,label:breed}")]
Precision = Annotated[Literal["32-true", "bf16-mixed", "16-mixed"], must_be("one of 32-true, bf16-mixed, 16-mixed")]
