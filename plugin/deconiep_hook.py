"""Makes the stock `lm_eval` find our model and tasks, for harness releases with no plugin discovery.

`deconiep_hook.pth` runs this at every interpreter start, so it imports next to nothing and acts only when
one of three harness modules is imported. Set DECONIEP_NO_HOOK=1 to turn it off.
"""

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow down every Python program.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

MODEL = "deconiep_lm_eval.cli.harness_model:DeconIEPLM"
TASK_ARGUMENTS = ("splits", "paraphrases")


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


def _register_model(_: "ModuleType") -> None:
    # Only after `lm_eval.models`: the harness fills its registry only while that is empty.
    registry = sys.modules["lm_eval.api.registry"].model_registry
    if "deconiep" not in registry:
        registry.register("deconiep", target=MODEL)


def _include_tasks(module: "ModuleType") -> None:
    import functools
    import inspect

    original = module.TaskManager.__init__
    signature = inspect.signature(original)
    if "include_path" not in signature.parameters:
        raise TypeError("TaskManager takes no include_path")

    @functools.wraps(original)
    def init(*args: "Any", **kwargs: "Any") -> None:
        call = signature.bind(*args, **kwargs)
        if call.arguments.get("include_defaults", True):
            given = call.arguments.get("include_path") or []
            paths = list(given) if isinstance(given, (list, tuple)) else [given]
            # Later paths win, so the user's own override ours.
            call.arguments["include_path"] = [task_folder(), *paths]
        original(*call.args, **call.kwargs)

    module.TaskManager.__init__ = init


def _keep_task_arguments_from_models(module: "ModuleType") -> None:
    """Tasks read `splits=` from --model_args, but `hf` would pass it on to a model that refuses it."""
    import inspect

    from_dict = module.LM.create_from_arg_obj.__func__
    from_string = module.LM.create_from_arg_string.__func__

    def is_for_model(cls: type, key: str) -> bool:
        return key not in TASK_ARGUMENTS or key in inspect.signature(cls).parameters

    def create_from_arg_obj(cls: type, arg_dict: "dict[str, Any]", *args: "Any", **kwargs: "Any") -> "Any":
        return from_dict(cls, {k: v for k, v in arg_dict.items() if is_for_model(cls, k)}, *args, **kwargs)

    def create_from_arg_string(cls: type, arg_string: str, *args: "Any", **kwargs: "Any") -> "Any":
        pairs = [pair for pair in (arg_string or "").split(",") if is_for_model(cls, pair.split("=")[0])]
        return from_string(cls, ",".join(pairs), *args, **kwargs)

    module.LM.create_from_arg_obj = classmethod(create_from_arg_obj)
    module.LM.create_from_arg_string = classmethod(create_from_arg_string)


_PATCHES = {
    "lm_eval.models": _register_model,
    "lm_eval.tasks.manager": _include_tasks,
    "lm_eval.api.model": _keep_task_arguments_from_models,
}


def _patch(module: "ModuleType") -> None:
    if vars(module).get("_deconiep_patched"):
        return
    vars(module)["_deconiep_patched"] = True
    try:
        _PATCHES[module.__name__](module)
    except Exception as error:  # A harness that we do not know must still start.
        print(f"deconiep: cannot plug into {module.__name__} of this lm-eval: {error!r}", file=sys.stderr)


class _Finder:
    """Lets the usual finders locate a harness module, and patches it once it has run."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in _PATCHES:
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
    for name in _PATCHES.keys() & sys.modules.keys():
        _patch(sys.modules[name])


def install_unless_disabled() -> None:
    if os.environ.get("DECONIEP_NO_HOOK", "") in ("", "0"):
        install()
