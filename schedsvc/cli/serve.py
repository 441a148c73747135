"""`schedsvc serve`. Its flags are made from the settings, so the two cannot differ."""

import gc
import inspect
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from schedsvc.server.settings import Settings, flag_of, load_settings


def serve(**flags: str | bool | None) -> None:
    """Run the service.

    Every flag can also be set in the environment: --log-level is SCHEDSVC_LOG_LEVEL.
    """
    settings = load_settings(**{name: value for name, value in flags.items() if value is not None})
    gc.disable()  # Modules make no garbage, and walking them is a tenth of the time to import them.
    from schedsvc.server.process import run

    gc.freeze()
    gc.enable()
    run(settings)


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    extra: Any = field.json_schema_extra
    is_switch = field.annotation is bool
    option = typer.Option(
        flag_of(name),
        help=field.description,
        metavar=extra["value"] or None,
        rich_help_panel=extra["group"],
        show_default=False if field.default is None or is_switch else str(field.default),
    )
    annotation = Annotated[bool | None, option] if is_switch else Annotated[str | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


_PARAMETERS = [_parameter(name, field) for name, field in Settings.model_fields.items()]
serve.__signature__ = inspect.Signature(_PARAMETERS)  # type: ignore[attr-defined]
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in _PARAMETERS}
