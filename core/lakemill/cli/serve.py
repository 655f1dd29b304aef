"""`lakemill serve`."""

import logging
import os
from typing import Annotated

import typer

from lakemill.cli.options import DEFAULT_CONFIG, ConfigOption, ModelOption, SetOption, open_home
from lakemill.errors import UsageError

log = logging.getLogger(__name__)

_SECRETS = {"api_key": "LAKEMILL_SERVE_API_KEY", "token": "LAKEMILL_SYNC_TOKEN"}


def serve(
    model: ModelOption = "champion",
    host: Annotated[str, typer.Option(help="Any address but loopback needs LAKEMILL_SERVE_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
) -> None:
    """Serve a model through OpenAI's chat and completions API. An alias is followed as it moves."""
    from lakemill.pipeline.config_file import read_values
    from lakemill.providers.loading import load_serving

    for override in overrides or ():
        for key, variable in _SECRETS.items():
            if override.startswith(("serve", "sync")) and key in override.replace("_tokens", ""):
                raise UsageError(f"Other users can read a command line, so --set takes no {key}. Export {variable}.")
    required = model in ("champion", "challenger") or model.isdecimal() or overrides or config != DEFAULT_CONFIG
    loaded = None
    try:
        loaded = open_home(config, overrides).config if required or config.exists() else None
    except UsageError as error:
        if required or not ("/" in model or os.path.isdir(model)):  # any other word may be one of its aliases
            raise
        if {"serve", "sync"} & read_values(config.absolute()).keys():  # such as an API key, which must not be dropped
            raise
        log.warning("%s is left aside, since this model needs no pipeline. %s", config, error)
    load_serving().serve(model, loaded, host, port)
