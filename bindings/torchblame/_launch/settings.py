"""What the command line tells the processes that the program starts."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Literal, Self

_VARIABLE = "TORCHBLAME_RUN"


@dataclass(frozen=True)
class Settings:
    check_nan: bool
    on_anomaly: Literal["raise", "warn"]
    max_skips: int
    report: str | None
    scratch: str  # A folder that the run's processes may make and share.

    def export(self) -> None:
        os.environ[_VARIABLE] = json.dumps(asdict(self))

    @classmethod
    def inherited(cls) -> Self | None:
        text = os.environ.get(_VARIABLE)
        return None if text is None else cls(**json.loads(text))
