"""The checkpoint as it is."""

from dataclasses import dataclass

from deconiep_lm_eval import Method


@dataclass(frozen=True, kw_only=True)
class Unmitigated(Method):
    name = "none"
    access = ""
    position = 0
