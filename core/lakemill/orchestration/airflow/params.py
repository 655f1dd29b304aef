"""The trigger form as Airflow renders and checks it."""

from typing import Any

from airflow.sdk import Param

from lakemill.config import Config
from lakemill.config.loading import value_at
from lakemill.orchestration.trigger_form import FORCE, PARENT, SECTIONS, VARIANT, WEIGHT, Field, weight_key

_ABOUT = {
    VARIANT: "A variant is trained and scored, and changes nothing that production uses.",
    PARENT: "A version number or an alias.",
    FORCE: "A stage to run again.",
}


def form_params(config: Config) -> dict[str, Param]:
    params = {}
    for section, fields in SECTIONS.items():
        for key, field in fields.items():
            if key.startswith("curate.quality") and not config.curate.quality:
                continue
            value = value_at(config, key)
            params[key] = _param(field, field.title, section, _ABOUT.get(key) or _about(key, value))
    for position, source in enumerate(config.sources if len(config.sources) > 1 else ()):
        key = weight_key(position)
        params[key] = _param(WEIGHT, f"Weight of {source.name}", "Mixture", _about(key, source.weight))
    return params


def _about(key: str, value: object) -> str:
    return f"{key}; the config {'does not set it' if value is None else f'has {value}'}."


def _param(field: Field, title: str, section: str, about: str) -> Param:
    about_it: dict[str, Any] = {"title": title, "description": about, "section": section}
    if field.bounds:
        # Airflow's number widget drops letters, so that 3e-4 becomes 34. With no `type` and a default that is text,
        # the form shows a text field, which `prepare` reads. A number that comes through the API is checked at once.
        return Param("", anyOf=[field.bounds, {"type": ["null", "string"], "pattern": r"^\s*$|\d"}], **about_it)
    choices: dict[str, Any] = (
        {"enum": [None, *field.choices], "values_display": {"null": "(unset)"}} if field.choices else {}
    )
    return Param(None, type=["null", "string"], **choices, **about_it)
