"""The `schedsvc` command. Only the module of the subcommand that is run gets imported."""

import os
import pkgutil
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from schedsvc.cli.errors import CommandError
from schedsvc.model.errors import ServiceError
from schedsvc.model.text import inert, without_passwords

# In the order that `--help` lists them. A target is a Typer command function, or a `typer.Typer`.
COMMANDS: dict[str, str] = {
    "serve": "schedsvc.cli.serve:serve",
    "health": "schedsvc.cli.health:health",
    "get": "schedsvc.cli.get:app",
    "describe": "schedsvc.cli.describe:describe",
    "submit": "schedsvc.cli.workloads:submit",
    "cancel": "schedsvc.cli.workloads:cancel",
    "reprioritize": "schedsvc.cli.workloads:reprioritize",
    "queue": "schedsvc.cli.queue:app",
    "history": "schedsvc.cli.history:history",
    "usage": "schedsvc.cli.history:usage",
    "dashboard": "schedsvc.cli.dashboard:dashboard",
    "audit": "schedsvc.cli.get:audit",
    "job": "schedsvc.cli.job:app",
    "drain": "schedsvc.cli.job:drain",
    "cordon": "schedsvc.cli.maintenance:cordon",
    "uncordon": "schedsvc.cli.maintenance:uncordon",
    "window": "schedsvc.cli.maintenance:window",
    "demo": "schedsvc.cli.demo:demo",
    "replay": "schedsvc.cli.replay:replay",
    "simulate-trace": "schedsvc.cli.simulate_trace:simulate_trace",
    "loadtest": "schedsvc.cli.loadtest:loadtest",
    "apply": "schedsvc.cli.manifests:apply",
    "explain": "schedsvc.cli.manifests:explain",
    "simulate": "schedsvc.cli.manifests:simulate",
    "kube-bridge": "schedsvc.cli.kube_bridge:kube_bridge",
    "backup": "schedsvc.cli.backup:backup",
    "restore": "schedsvc.cli.backup:restore",
}


class _Commands(TyperGroup):
    """Usage errors quote their argument, which may be a store's URL in the wrong place."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:
            error.message = without_passwords(error.message)
            raise


def build_app(commands: Iterable[str] = COMMANDS) -> typer.Typer:
    """The application, with the named subcommands."""
    app = typer.Typer(cls=_Commands, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name in commands:
        target = pkgutil.resolve_name(COMMANDS[name])
        if isinstance(target, typer.Typer):
            app.add_typer(target, name=name)
        else:
            app.command(name)(target)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command and exits: with 1 if it failed, and 2 if it was not understood."""
    # gRPC reads this as it loads. Otherwise it writes a line of its own for each failed handshake.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    arguments = sys.argv[1:] if arguments is None else arguments
    first_word = (arguments or _words_to_complete()[1:])[:1]
    app = build_app([name for name in first_word if name in COMMANDS] or COMMANDS)
    try:
        app(arguments, prog_name="schedsvc")
    except (CommandError, ServiceError) as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except UnicodeEncodeError as error:  # Such bytes can name a file, but no request takes them.
        _fail(f"{error.object} is not UTF-8 text")


def _words_to_complete() -> list[str]:
    """The whole words so far, if a shell asks for completions."""
    line = os.environ.get("COMP_WORDS") or os.environ.get("_TYPER_COMPLETE_ARGS", "")
    return line.split()[:-1] if "_SCHEDSVC_COMPLETE" in os.environ else []


def _fail(message: str) -> None:
    lines = without_passwords(message).split("\n")
    print("error:", "\n".join(map(inert, lines)), file=sys.stderr)
    sys.exit(1)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"schedsvc {version('schedsvc')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the release."),
    ] = False,
) -> None:
    """A scheduling service for resource managers."""
