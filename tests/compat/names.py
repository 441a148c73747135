"""What programs and operators may rely on, by name. As a script, it prints that as JSON."""

import dataclasses
import enum
import inspect
import json

import typer

import schedsvc_client
from schedsvc import plugins
from schedsvc.cli.main import build_app
from schedsvc.engine import extensions
from schedsvc_client import quantity
from schedsvc_tools import local_server

# Of these classes only some members are public. docs/plugins.md lists them.
_MEMBERS = {
    "Cluster": "nodes allocations claims queues workloads namespace_labels table",
    "NodeState": "name node labels capacity allocations loads",
    "Shape": " ".join(plugins.Shape.__struct_fields__),
}
_MADE_BY_OTHERS = {"Cluster", "NodeState", "Cycle", "AsyncCycle", "Watch", "AsyncWatch"}
_QUANTITY = "parse_quantity to_units to_milli resource_amount format_milli format_bytes"


def _parameters(function):
    """As `help` shows them, without annotations."""
    found = inspect.signature(function).parameters.values()
    return [
        ("*, " if each.kind is each.KEYWORD_ONLY else "") + str(each.replace(annotation=each.empty))
        for each in found
    ]


def _entries(name, value):
    """A function has its parameters, a constant its value, and a class an entry for each member."""
    if inspect.isfunction(value):
        yield name, _parameters(value)
    elif not inspect.isclass(value):
        yield name, repr(value) if isinstance(value, str | int) else "attribute"
    elif issubclass(value, enum.Enum):
        yield from ((f"{name}.{each.name}", repr(each.value)) for each in value)
    else:
        yield from _class_entries(name, value)


def _class_entries(name, kind):
    is_error = issubclass(kind, Exception)
    is_built = kind.__name__ not in _MADE_BY_OTHERS and not inspect.isabstract(kind)
    yield name, _parameters(kind.__init__ if is_error else kind) if is_built else "class"
    if inspect.isabstract(kind):
        yield f"{name} must define", " ".join(sorted(kind.__abstractmethods__))
    if is_error:
        for parent in kind.__mro__[1:-3]:
            yield f"{name} is a {parent.__name__}", "class"
        return
    members = {each for each in dir(kind) if not each.startswith("_")}
    if dataclasses.is_dataclass(kind):
        return
    for member in sorted(_MEMBERS.get(kind.__name__, "").split() or members):
        yield from _entries(f"{name}.{member}", getattr(kind, member))


def _command_entries(name, command):
    positional = [each for each in command.params if each.param_type_name == "argument"]
    yield name, [each.name + ("" if each.required else "=None") for each in positional]
    for option in (each for each in command.params if each not in positional):
        for flag in (*option.opts, *option.secondary_opts):
            kind = "required" if option.required else "switch" if option.is_flag else "value"
            yield f"{name} {flag}", kind
            if option.envvar:
                yield f"{name} {flag} reads {option.envvar}", kind
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _command_entries(f"{name} {word}", subcommand)


def public_names():
    found = dict(_command_entries("schedsvc", typer.main.get_command(build_app())))
    for module, names in (
        (schedsvc_client, schedsvc_client.__all__),
        (quantity, _QUANTITY.split()),
        (local_server, ["LocalServer", "LocalServerError"]),
        (plugins, plugins.__all__),
    ):
        for name in names:
            found.update(_entries(f"{module.__name__}.{name}", getattr(module, name)))
    return found | {"entry points": f"{extensions.PLUGINS} {extensions.SCORERS}"}


if __name__ == "__main__":
    print(json.dumps(public_names()))
