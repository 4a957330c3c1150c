"""Quotes the lines of a diagnosis that has been made from records, which hold no source."""

import linecache
import os
from typing import Any

from torchblame._launch.records import About

_MAX_SOURCE = 20_000


def _path_of(file: str, about: About) -> str:
    return os.path.normpath(os.path.join(about.started_in, file))


def has_source(about: About, file: str) -> bool:
    """False for a file that has been written since the process began."""
    path = _path_of(file, about)
    return os.path.isfile(path) and os.stat(path).st_ctime <= about.started


def _add_source(place: dict[str, Any], about: About) -> bool:
    """The result is false if the file has changed."""
    if not place.get("file") or place["file"].startswith("<"):
        return True
    file = place["file"] = _path_of(place["file"], about)
    if place.get("source") is not None or not place["line"] or not os.path.isfile(file):
        return True
    if not has_source(about, file):
        return False
    linecache.checkcache(file)
    place["source"] = linecache.getline(file, place["line"]).rstrip()[:_MAX_SOURCE] or None
    return True


def worded(diagnosis: dict[str, Any], about: About) -> dict[str, Any]:
    from torchblame import _deaths

    if not _add_source(diagnosis["blame"], about):
        diagnosis["evidence"].setdefault("called", {})["has_changed"] = True
    for place in diagnosis["related"]:
        _add_source(place, about)
    for frame in diagnosis["blame"].get("stack", ()):
        if not frame["file"].startswith("<"):
            frame["file"] = _path_of(frame["file"], about)
    return _deaths.put_into_words(diagnosis)
