"""Runs a function when a module has been imported, without importing it."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class ImportWatcher:
    """While on ``sys.meta_path``, calls ``callback`` as the import of one of ``names`` ends."""

    def __init__(self, names: "Container[str]", callback: "Callable[[ModuleType], object]") -> None:
        self._names, self._callback = names, callback

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in self._names or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return None
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_and_call(module: "ModuleType") -> None:
            loader.exec_module = execute  # type: ignore[method-assign]
            execute(module)
            if self in sys.meta_path:
                self._callback(module)

        loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec


def when_imported(name: str, callback: "Callable[[ModuleType], object]") -> None:
    """Calls ``callback`` with the module ``name``: now if it is loaded, else as its import ends."""

    def call_once(module: "ModuleType") -> None:
        # This makes a new list, as another thread's import may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not watcher]
        callback(module)

    watcher = ImportWatcher({name}, call_once)
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, watcher)
