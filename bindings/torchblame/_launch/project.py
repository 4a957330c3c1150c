"""The settings that a team keeps under ``[tool.torchblame]`` in ``pyproject.toml``."""

import fnmatch
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchblame._launch.flags import BadUsage, Flags, RunFlags
from torchblame._launch.screen import say_in_one_line
from torchblame._util.options import known_codes

_BY_FILE, _BY_PACKAGE = "per-file-ignores", "per-package-ignores"


@dataclass(frozen=True)
class Project:
    file: str | None = None
    # These two give the codes of the findings that are silenced.
    by_pattern: dict[str, list[str]] = field(default_factory=dict)
    by_package: dict[str, list[str]] = field(default_factory=dict)

    def silences(self, code: str, file: str) -> bool:
        path, home = Path(file).resolve(), Path(self.file or "").resolve().parent
        return any(
            code in codes and _matches(path, pattern, home)
            for pattern, codes in self.by_pattern.items()
        ) or any(
            code in codes and _is_in_package(path, package)
            for package, codes in self.by_package.items()
        )


def _matches(path: Path, pattern: str, home: Path) -> bool:
    """As in ruff, a pattern is a file's name or a path from ``home``. It may also name a folder."""
    whole = os.path.normpath(pattern if os.path.isabs(pattern) else f"./{pattern}")
    places = [path, *path.parents]
    names = map(str, places) if os.path.isabs(whole) else (os.path.relpath(p, home) for p in places)
    variants = {whole, whole.replace("**/", "")}
    return fnmatch.fnmatchcase(path.name, pattern) or any(
        fnmatch.fnmatchcase(name, variant) for name in names for variant in variants
    )


def _is_in_package(path: Path, name: str) -> bool:
    package = getattr(sys.modules.get(name), "__dict__", {})
    homes = package.get("__path__") or [package.get("__file__")]
    return any(home and path.is_relative_to(Path(home).resolve()) for home in homes)


def _table_in(file: Path) -> object:
    try:
        content = file.read_bytes()
    except OSError:
        return None
    if b"torchblame" not in content:
        return None
    import tomllib

    tools = tomllib.loads(content.decode("utf-8-sig")).get("tool")
    return tools.get("torchblame") if isinstance(tools, dict) else None


def _folders_to_search(script: str, folder: Path) -> list[Path]:
    """A script of the environment's, such as ``torchrun``, belongs to no project."""
    path = Path(os.path.normpath(folder / script))
    is_projects = bool(script) and os.path.exists(path) and not path.is_relative_to(sys.prefix)
    return [*(path.parents if is_projects else ()), folder, *folder.parents]


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _flag_of(key: str, value: object, flags: RunFlags) -> str:
    names = flags.names()
    if key not in names:
        known = ", ".join([*names, _BY_FILE, _BY_PACKAGE])
        raise BadUsage(f"{key!r} is no key of [tool.torchblame]; the keys are {known}")
    if names[key].nargs == 0:
        if not isinstance(value, bool):
            raise BadUsage(f"{key} must be true or false, got {value!r}")
        opposite = key.removeprefix("no-") if key.startswith("no-") else f"no-{key}"
        return f"--{key if value else opposite}"
    if type(value) is not str and (key, type(value)) != ("max-skips", int):
        raise BadUsage(f"{key} cannot be {value!r}")
    return f"--{key}={value}"


def _read(file: Path, table: dict[str, object]) -> tuple[Project, Flags]:
    def say(slip: object) -> None:
        say_in_one_line(f"{file}: {slip}; the job is watched without that")

    project, flags = Project(str(file)), RunFlags()
    silenced = {_BY_FILE: project.by_pattern, _BY_PACKAGE: project.by_package}
    for key, value in table.items():
        if key not in silenced:
            for each in _as_list(value) if key == "ignore" else [value]:
                try:
                    flags.take([_flag_of(key, each, flags)])
                except BadUsage as slip:
                    say(slip)
        elif isinstance(value, dict):
            for place, codes in value.items():
                try:
                    silenced[key][place] = list(known_codes(_as_list(codes)))
                except ValueError as slip:
                    say(f"{key}, {place}: {slip}")
        else:
            say(f"{key} must be a table of lists of codes")
    if "report" in flags.given:
        flags.given["report"] = str(file.parent / os.path.expanduser(flags.given["report"]))
    return project, flags.given


def find_project(script: str, folder: Path) -> tuple[Project, Flags]:
    """Reads the nearest file that has our table, above the script or else the working folder."""
    for file in dict.fromkeys(
        each / "pyproject.toml" for each in _folders_to_search(script, folder)
    ):
        try:
            table = _table_in(file)
            if not isinstance(table, dict | None):
                raise ValueError("tool.torchblame must be a table")
        except (ValueError, RecursionError) as error:
            say_in_one_line(f"{file}: {error}; the job is watched without its settings")
            break
        if table is not None:
            return _read(file, table)
    return Project(), {}
