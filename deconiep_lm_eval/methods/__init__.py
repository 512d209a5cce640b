"""The methods, one to a file. A `Method` subclass in this folder is found by its `name`."""

import functools
import pkgutil
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from deconiep_lm_eval.methods.base.method import Method
from deconiep_lm_eval.runtime.errors import DeconIEPError, did_you_mean
from deconiep_lm_eval.runtime.validation import built


@functools.cache
def known_methods() -> dict[str, type[Method]]:
    """Every method's class by its name, in the order that tables list them."""
    modules = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    methods = [cls for cls in classes if issubclass(cls, Method) and "name" in vars(cls)]
    return {cls.name: cls for cls in sorted(methods, key=lambda cls: (cls.position, cls.name))}


def method_class(name: object) -> type[Method]:
    # YAML and the harness may read `none` as None.
    wanted, known = str(name).strip().lower().replace("_", "-"), known_methods()
    if wanted not in known:
        raise DeconIEPError(f"Unknown method '{name}'.{did_you_mean(wanted, known)} Use one of {', '.join(known)}.")
    return known[wanted]


def make_method(name: object, settings: Mapping[str, Any]) -> Method:
    cls = method_class(name)
    return built(cls, settings, f"The method {cls.name}")
