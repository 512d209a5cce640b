"""What a user's program can name, as the present code has it."""

import dataclasses
import inspect
import typing

from harness_runs import manager

import deconiep_lm_eval
from deconiep_lm_eval.cli.commands import app
from deconiep_lm_eval.methods import known_methods


def _parameters(callable_):
    """In order, each with its default. A required one has an empty list."""
    parameters = inspect.signature(callable_).parameters.values()
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return {each.name: [] if each.default is each.empty else [each.default] for each in named}


def _members(cls):
    fields = {field.name for field in dataclasses.fields(cls)}
    return sorted(fields | {name for name in dir(cls) if not name.startswith("_")})


def _returned(function):
    hint = typing.get_type_hints(function)["return"]
    cls = typing.get_args(hint)[0] if typing.get_origin(hint) is list else hint
    return _members(cls) if dataclasses.is_dataclass(cls) else []


def _flags(command):
    return sorted(name for argument in app[command].assemble_argument_collection() for name in argument.names)


def surface():
    public = {name: getattr(deconiep_lm_eval, name) for name in deconiep_lm_eval.__all__}
    functions = {name: value for name, value in public.items() if inspect.isfunction(value)}
    classes = {name: value for name, value in public.items() if dataclasses.is_dataclass(value)}
    commands = [name for name in app if not name.startswith("-")]
    return {
        "names": {"__all__": sorted(public), "tasks": sorted(manager({}).task_index)},
        "parameters": {name: _parameters(value) for name, value in (functions | classes).items()},
        "methods": {name: _parameters(cls) for name, cls in known_methods().items()},
        "members": {name: _members(cls) for name, cls in classes.items()},
        "results": {name: _returned(function) for name, function in functions.items()},
        "flags": {command: _flags(command) for command in commands},
    }
