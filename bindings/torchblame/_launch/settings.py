"""What the first process of a run tells the processes that the program starts."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Self

from torchblame._util.options import Options

_VARIABLE = "TORCHBLAME_RUN"


@dataclass(frozen=True)
class Settings:
    options: Options
    report: str | None
    scratch: str  # The processes of the run may make this folder, and share it.
    stale: str | None = None  # The identity of a file that an earlier run has left at `report`.

    def export(self) -> None:
        os.environ[_VARIABLE] = json.dumps(asdict(self))

    @staticmethod
    def decline() -> None:
        """Tells this process's children that there is no run, and that it has said why."""
        os.environ[_VARIABLE] = ""

    @staticmethod
    def is_declined() -> bool:
        return os.environ.get(_VARIABLE) == ""

    @classmethod
    def inherited(cls) -> Self | None:
        text = os.environ.get(_VARIABLE)
        if text is None:
            return None
        fields = json.loads(text)
        return cls(Options(**fields.pop("options")), **fields)
