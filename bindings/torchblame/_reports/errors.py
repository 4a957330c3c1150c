"""The exceptions and the warning that torchblame raises itself."""


class AnomalyError(RuntimeError):
    """A NaN or Inf did harm, or a finding was raised. The message is the text of its report."""

    __module__ = "torchblame"


class CheckError(AssertionError):
    """A check or a predicate failed. The message is the text of its report."""

    __module__ = "torchblame"


class AnomalyWarning(RuntimeWarning):
    """An alarm under ``on_anomaly="warn"``, or a failed check under ``on_fail="warn"``."""

    __module__ = "torchblame"
