"""Makes the stock `lm_eval` find our model and tasks, for harness releases with no plugin discovery.

`deconiep_hook.pth` runs this at every interpreter start, so it imports next to nothing and acts only when
one of a few harness modules is imported. Set DECONIEP_NO_HOOK=1 to turn it off.
"""

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow down every Python program.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


_WATCHED = {
    f"lm_eval.{name}" for name in ("api.model", "models", "tasks.manager", "evaluator", "utils", "_cli.harness")
}


def task_folder() -> str:
    """The folder of the YAML tasks: beside the package in a checkout, else as installed."""
    from importlib.util import find_spec
    from pathlib import Path

    package = find_spec("deconiep_lm_eval")
    if package and package.origin:
        root = Path(package.origin).parents[1]
        if (root / "plugin" / "deconiep_hook.py").is_file():
            return str(root / "tasks")
    return str(Path(__file__).with_name("deconiep_tasks"))


def _patch(module: "ModuleType") -> None:
    try:
        from deconiep_lm_eval.harness.patches import plug_into

        plug_into(module)
    except Exception as error:  # A harness that we do not know must still start.
        print(f"deconiep: {error}", file=sys.stderr)


class _Finder:
    """Lets the usual finders locate a harness module, and patches it once it has run."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in _WATCHED:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return spec
        loader: Any = spec.loader
        run = loader.exec_module

        def exec_module(module: "ModuleType") -> None:
            run(module)
            if module.__name__ == name:  # A loader may serve many modules.
                _patch(module)

        loader.exec_module = exec_module
        return spec


def install() -> None:
    """Plug into the harness, whether or not it has been imported yet. Safe to call twice."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    for name in _WATCHED & sys.modules.keys():
        _patch(sys.modules[name])


def install_unless_disabled() -> None:
    if os.environ.get("DECONIEP_NO_HOOK", "") in ("", "0"):
        install()
