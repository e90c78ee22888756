"""Describes the public interface. At a release, record it beside that release's samples:

python tests/stored/interface.py > tests/stored/VERSION/interface.json
"""

import dataclasses
import inspect
import json
from pathlib import Path

import typer.main

import bertie
import bertie.nn
import bertie.sklearn
from bertie import settings
from bertie.cli.commands import app
from bertie.model.folder import ModelFolder
from bertie.serving.app import create_app
from bertie.serving.service import Service

# The settings class behind each function's `**settings`.
SETTINGS = {
    "check": ["CheckSettings"],
    "convert": ["ConvertSettings"],
    "distill": ["DistillSettings"],
    "embed": ["EmbedSettings"],
    "evaluate": ["EvaluateSettings", "CorpusEvaluateSettings", "EmbeddingEvaluateSettings"],
    "export": ["ExportSettings"],
    "finetune": ["FinetuneSettings"],
    "inspect": ["InspectSettings"],
    "load": ["InferenceSettings"],
    "predict": ["PredictSettings"],
    "prepare": ["PrepareSettings"],
    "pretrain": ["PretrainSettings"],
    "review": ["ReviewSettings"],
    "score": ["ReadSettings"],
    "search": ["SearchSettings"],
    "serve": ["ServeSettings"],
    "vocab": ["VocabSettings"],
}


def interface():
    """One line for each thing that a program may rely on."""
    exported = [line for module in (bertie, bertie.nn, bertie.sklearn) for line in exports(module)]
    return sorted({*commands(), *exported, *fields(), *routes()})


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        for place, argument in enumerate(arguments, 1):
            yield f"command {name}: argument {place} is {argument.name}"
        for option in command.params:
            if option.param_type_name != "option":
                continue
            takes = (
                ["no value"] if option.is_flag else ["a value", *["many values"] * option.multiple]
            )
            for flag in (*option.opts, *option.secondary_opts):
                yield from (f"command {name}: {flag} takes {values}" for values in takes)
            if option.envvar:
                yield f"command {name}: {option.opts[0]} reads {option.envvar}"


def exports(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        yield f"export {path}"
        if not inspect.isclass(value):
            yield from parameters(path, value)
            continue
        if issubclass(value, Exception):
            yield from (f"export {path} is a {base.__name__}" for base in value.__mro__[1:-2])
        for member, function in vars(value).items():
            if member == "__init__" or not member.startswith("_"):
                yield f"export {path}.{member}"
                if inspect.isfunction(function) or isinstance(function, classmethod):
                    yield from parameters(f"{path}.{member}", getattr(value, member))


def parameters(path, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values(), 1):
        yield f"export {path} takes {parameter.name}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"export {path} takes {parameter.name} in place {place}"
        if parameter.default is not parameter.empty:
            yield f"export {path} can do without {parameter.name}"


def fields():
    for function, classes in SETTINGS.items():
        for name in classes:
            for field in dataclasses.fields(getattr(settings, name)):
                yield f"setting of {function}: {field.name}"


def routes():
    folder = ModelFolder(Path(__file__).with_name("1") / "model")
    schema = create_app(Service(folder, settings.ServeSettings())).openapi()
    for path, methods in schema["paths"].items():
        for method, route in methods.items():
            yield f"route {method.upper()} {path}"
            if body := route.get("requestBody"):
                shape = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
                for field in schema["components"]["schemas"][shape]["properties"]:
                    yield f"route {method.upper()} {path} takes {field}"


if __name__ == "__main__":
    print(json.dumps(interface(), indent=0))
