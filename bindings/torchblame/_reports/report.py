"""The public form of a report."""

import copy
from typing import Any, Self

VERSION = 1


def render(data: dict[str, Any], colour: bool = False) -> str:
    # This is put off, so that the program itself decides which C++ library is loaded first.
    from torchblame import _viewer

    return _viewer.render(data, colour)


def note_text(data: dict[str, Any], colour: bool = False) -> str:
    return "torchblame: " + render(data, colour)


class Blame(dict[str, Any]):
    """The fields of a report's ``blame``, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"the blame of this report has no field {name!r}") from None


class Report:
    """What went wrong and where. ``str(report)`` is its text."""

    __module__ = "torchblame"
    __slots__ = ("_data",)

    _data: dict[str, Any]

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """Reads what `to_dict` returned, in this release or an earlier one.

        Raises ValueError, with the cause, if ``data`` is no report or has a newer version.
        """
        if (
            not isinstance(data, dict)
            or type(data.get("version")) is not int
            or data["version"] < 1
        ):
            raise ValueError("not a torchblame report: it has no version")
        if data["version"] > VERSION:
            raise ValueError(
                f"the report has version {data['version']}, and this torchblame reads up to "
                f"version {VERSION}: upgrade it"
            )
        for field in ("kind", "message", "blame"):
            if data.get(field) is None:
                raise ValueError(f"not a torchblame report: it has no {field}")
        try:
            render(data)
        except ValueError as error:
            raise ValueError(f"not a torchblame report: {error}") from None
        report = cls.__new__(cls)
        report._data = copy.deepcopy(data)
        return report

    @property
    def kind(self) -> str:
        """The kind of report, such as ``"non_finite"`` or ``"finding"``."""
        return str(self._data["kind"])

    @property
    def code(self) -> str | None:
        """The code of a finding, and None for any other kind."""
        return self._data.get("code")

    @property
    def message(self) -> str:
        """The first line of the text."""
        return str(self._data["message"])

    @property
    def blame(self) -> Blame:
        """The place to fix, with ``file``, ``line``, ``op``, ``module`` and the other fields."""
        return Blame(copy.deepcopy(self._data["blame"]))

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data for `json.dump`, with any fields that a later release added."""
        return copy.deepcopy(self._data)

    def __str__(self) -> str:
        return render(self._data)

    def __repr__(self) -> str:
        return f"<torchblame.Report {self._data['kind']}: {self._data['message']!r}>"

    def __eq__(self, other: object) -> bool:
        return self._data == other._data if isinstance(other, Report) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._data["message"])
