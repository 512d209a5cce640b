"""`lm_eval --model deconiep`: reads `method=`, and builds the model that it names."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.harness import model
from deconiep_lm_eval.harness.loading import check_spelling
from deconiep_lm_eval.harness.reference import reference_arguments
from deconiep_lm_eval.perturbation.saved import load_generator

log = logging.getLogger(__name__)

_OURS = ("deconiep", "deconiep-paper")


class DeconIEPLM(model.DeconIEPLM):
    __doc__ = f"""{model.DeconIEPLM.__doc__}
    Two more arguments choose another method. Its own settings, such as `block=`, can stand beside them.

        method: One of the methods in docs/methods.md. A rival gives an `LM` of another class.
        tuned: The folder that `deconiep compare` wrote, for the settings that it chose.
    """

    def __new__(cls, *args: Any, method: object = "deconiep", **arguments: Any) -> Any:
        return super().__new__(cls) if _name(method) in _OURS else _rival(_name(method), *args, **arguments)

    def __init__(
        self, *args: Any, method: object = "deconiep", tuned: str | os.PathLike[str] | None = None, **arguments: Any
    ) -> None:
        if tuned is not None:
            settings = _tuned(tuned, _name(method))["settings"]
            arguments = {key: settings[key] for key in ("generator", "zeta", "refine_steps")} | arguments
        source = args[1] if len(args) > 1 else arguments.get("generator")
        if _name(method) == "deconiep-paper" and source:
            saved = load_generator(str(source), arguments.get("generator_revision"), arguments.get("token"))
            if saved.provenance.training.get("preset") != "paper":
                raise DeconIEPError(
                    f"method=deconiep-paper needs a generator from `deconiep train --preset paper`, and '{source}' "
                    "is not one. Train one, or drop method=."
                )
        super().__init__(*args, **arguments)


def _name(method: object) -> str:
    if method == "deconiep":  # The usual run imports no rival.
        return "deconiep"
    from deconiep_lm_eval.methods import method_class

    return method_class(method).name


def _tuned(source: str | os.PathLike[str] | None, name: str) -> dict[str, Any]:
    from deconiep_lm_eval.mitigation.tuned_file import read_tuned

    return {"settings": {}} if source is None else read_tuned(Path(source).expanduser(), name)


def _rival(
    name: str,
    pretrained: Any = None,
    generator: Any = None,
    *,
    generator_revision: str | None = None,
    tuned: Any = None,
    reference: Any = None,
    reference_args: Any = None,
    **arguments: Any,
) -> Any:
    from deconiep_lm_eval.methods import make_method, method_class
    from deconiep_lm_eval.mitigation.model import MethodLM

    if pretrained is None:
        raise DeconIEPError(f"method={name} needs pretrained=MODEL in --model_args.")
    record = _tuned(tuned, name)
    saved = load_generator(str(generator), generator_revision, arguments.get("token")) if generator else None
    tuned_for = record.get("checkpoint_fingerprint", saved and saved.provenance.checkpoint_fingerprint)
    given = {f.name: arguments.pop(f.name) for f in dataclasses.fields(method_class(name)) if f.name in arguments}
    if unused := sorted(arguments.keys() & {"zeta", "refine_steps"}):
        raise DeconIEPError(f"method={name} has no {unused[0]}. Remove it from --model_args.")
    check_spelling(MethodLM, arguments, [field.name for field in dataclasses.fields(method_class(name))] + ["tuned"])
    method = make_method(name, record["settings"] | given).beside(saved)
    theirs = None
    if method.needs_reference:
        if "reference_arguments" not in record:
            named = {"reference_arguments": {"pretrained": saved and saved.provenance.reference}}
            record = (saved and saved.provenance.gate) or named
        if not (reference or record["reference_arguments"]["pretrained"]):
            raise DeconIEPError(f"method={name} needs reference=MODEL in --model_args.")
        theirs = reference_arguments(record, reference, reference_args, arguments)
    lm = MethodLM(method, theirs, pretrained, **arguments)
    if tuned_for not in (None, lm.weights):
        log.warning(
            f"{name} was tuned for other weights than these, or they are quantised or offloaded otherwise. Its "
            "settings may mean nothing here. Tune it for this checkpoint."
        )
    return lm
