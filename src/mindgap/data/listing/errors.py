"""The kinds of failure that the code in this package tells apart. The user sees each as an ordinary UserError."""

from mindgap.support.errors import UserError


class NotAnImageList(UserError):
    """A table names no images, as with a training log. In a folder of images, such a file is ignored."""


class UnclearLabels(UserError):
    """A table names images, but it is unclear which column has their classes, if any does."""


class BrokenSplit(UserError):
    """A table gives a split or tasks, but has a fault. Ignoring it would silently lose the user's split."""


class EmptyClass(UserError):
    """The layout of the folders is understood, but one class folder has no images."""
