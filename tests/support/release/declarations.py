"""Prints what the importable lakemill declares: its commands, config keys and Python names, as facts by name.

Usage: declarations MODULE:FUNCTION CONFIG. Each fact stands alone, so that an addition changes none of the others.
"""

import inspect
import json
import sys
from enum import Enum, EnumType
from importlib import import_module
from pkgutil import resolve_name
from typing import get_args
from unittest.mock import patch

import typer

_LAYER = ("forward",)
# As docs/api.md and the pages that it links to give them, each with its documented methods.
PUBLIC = {
    "lakemill": {
        "load_config": (),
        "run": (),
        "LakemillError": (),
        "UsageError": (),
        "IndexedDataset": ("__len__", "__getitem__", "__iter__"),
        "IndexedDatasetWriter": ("add", "add_many", "close", "__enter__"),
    },
    "lakemill.orchestration.airflow": {"build_dags": ()},
    "lakemill_training.parallel": dict.fromkeys(
        ("ColumnParallelLinear", "RowParallelLinear", "ParallelFFN", "VocabParallelEmbedding"), _LAYER
    ),
    "lakemill_serving.interpret": dict.fromkeys(
        ("attention", "attribution", "patch", "heads", "ioi", "ccs", "swap_graph"), ()
    ),
}


def command_tree(entry_point):
    """The application that the entry point would call."""
    with patch.object(typer.Typer, "__call__", autospec=True) as call:
        resolve_name(entry_point)()
    return typer.main.get_command(call.call_args.args[0])


def command_facts(command, path="lakemill"):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    required = []
    for parameter in command.params:
        default = parameter.default.value if isinstance(parameter.default, Enum) else parameter.default
        kind = parameter.type_descriptor.annotation
        choices = [choice.value for choice in kind] if isinstance(kind, EnumType) else []
        takes = "nothing" if getattr(parameter, "is_flag", False) else "a choice" if choices else kind.__name__
        fact = f"takes {takes}{', repeatable' * parameter.multiple}, default {json.dumps(default, default=str)}"
        is_argument = parameter in arguments
        names = [f"argument {arguments.index(parameter) + 1}"] if is_argument else parameter.opts
        for name in names + parameter.secondary_opts:
            yield f"{path} {name}", fact if name == names[0] else f"the same as {names[0]}"
        for choice in choices:
            yield f"{path} {names[0]} accepts {choice}", True
        required += names[:1] * parameter.required
    yield f"{path} requires", sorted(required)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from command_facts(subcommand, f"{path} {name}")


def config_facts(schema, definitions, key=""):
    schema = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    for choice in schema.get("enum", ()):
        yield f"{key} accepts {json.dumps(choice)}", True
    if "type" in schema and key:
        yield f"{key} accepts any {schema['type']}" if "enum" not in schema else f"{key} has choices", True
    for alternative in schema.get("anyOf", ()):
        yield from config_facts(alternative, definitions, key)
    if isinstance(schema.get("items"), dict):
        yield from config_facts(schema["items"], definitions, f"{key}[]")
    if "properties" in schema:
        yield f"{key or 'the config'} requires", sorted(schema.get("required", ()))
    for name, field in schema.get("properties", {}).items():
        inner = f"{key}.{name}".lstrip(".")
        if "default" in field and "$ref" not in field:  # a section's default is that of its keys
            yield f"{inner} defaults to", field["default"]
        yield from config_facts(field, definitions, inner)


def signature_facts(name, function):
    required = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        by_position = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        place = f"position {position}" if by_position else parameter.kind.description
        has_default = parameter.default is not parameter.empty
        yield f"{name}({parameter.name})", place + f", default {parameter.default!r}" * has_default
        if not has_default and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            required.append(parameter.name)
    yield f"{name} requires", required


def result_facts(name, kind):
    """The attributes of a function's result, and of the records inside it."""
    for attribute, field in getattr(kind, "model_fields", {}).items():
        yield f"{name}.{attribute} exists", True
        yield from result_facts(f"{name}.{attribute}", field.annotation)
    for method in ("to_dict", "to_html"):
        if hasattr(kind, method):
            yield f"{name}.{method} exists", True
    for inner in get_args(kind):
        yield from result_facts(name, inner)


def python_facts():
    for module, names in PUBLIC.items():
        for name, methods in names.items():
            value, path = getattr(import_module(module), name, None), f"{module}.{name}"
            if value is None:
                continue
            for base in getattr(value, "__mro__", ())[1:]:
                if base.__name__ in ("Exception", "LakemillError", "Module"):
                    yield f"{path} is a {base.__name__}", True
            if not (inspect.isclass(value) and issubclass(value, Exception)):
                yield from signature_facts(path, value)
            if inspect.isfunction(value):
                yield from result_facts(f"{path}()", inspect.signature(value).return_annotation)
            for method in methods:
                if hasattr(value, method):
                    yield from signature_facts(f"{path}.{method}", getattr(value, method))


if __name__ == "__main__":
    import lakemill

    schema = type(lakemill.load_config(sys.argv[2])).model_json_schema()
    facts = {
        "commands": dict(command_facts(command_tree(sys.argv[1]))),
        "config": dict(config_facts(schema, schema["$defs"])),
        "python": dict(python_facts()),
    }
    print(json.dumps(facts))
