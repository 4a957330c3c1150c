"""What one run of a program leaves for the judge."""

from dataclasses import dataclass, field

UNWATCHED, EVERY_OP, AT_BACKWARD = MODES = ("unwatched", "every_op", "at_backward")


@dataclass(frozen=True)
class Blame:
    """The part of an alarm or a finding that is judged."""

    line: int | None  # It is None if the blamed file is not the program.
    message: str = ""
    code: str | None = None
    is_certain: bool = True
    related_lines: tuple[int, ...] = ()
    why_not_inside: str | None = None  # The report says so if it blames the call of compiled code.


@dataclass
class Result:
    notes: list[tuple[str, str]] = field(default_factory=list)  # Each is a name and a digest.
    harmed: set[str] = field(default_factory=set)  # These notes have had a NaN or an Inf.
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    alarms: list[Blame] = field(default_factory=list)
    findings: list[Blame] = field(default_factory=list)
    logged: list[str] = field(default_factory=list)
    claims: list[tuple[str, str, bool | None]] = field(default_factory=list)  # See `oracle.judge`.
    own_errors: list[str] = field(default_factory=list)
    stale_facts: list[str] = field(default_factory=list)  # The process's record still has these.
    peak_megabytes: float = 0.0
    death: str | None = None

    @property
    def has_lost_context(self):
        """The programs that follow then need a new process."""
        return "CUDA error" in (self.error or "")

    @property
    def has_skipped(self):
        return any(name == "skip" for name, _ in self.notes)
