"""What the ranks need to know to push weights. The token goes by the environment, so that it is never stored."""

import logging
import os
from collections.abc import Sequence
from typing import Literal

from lakemill import secrets
from lakemill.config.serving import TOKEN_VARIABLE, Sync, sync_token
from lakemill.storage.artifacts import Record

log = logging.getLogger(__name__)


class SyncPlan(Record):
    url: str
    every: int
    precision: Literal["bf16", "fp8"]
    tokenizer: str  # the URI of a tokenizer.json
    stop_ids: list[int] = []


def plan_sync(settings: Sync, tokenizer: str, stop_ids: Sequence[int] = ()) -> SyncPlan | None:
    """Decide whether the ranks push weights, and put the token in the environment if they do.

    Call before the ranks are launched: they inherit this process's environment.
    """
    if settings.url is None:
        return None
    if not (token := sync_token(settings)):
        log.warning("sync.url is set, but weight sync is off without a token. Set sync.token or %s.", TOKEN_VARIABLE)
        return None
    os.environ[TOKEN_VARIABLE] = token
    url = secrets.without_login(settings.url)
    return SyncPlan(
        url=url, every=settings.every, precision=settings.precision, tokenizer=tokenizer, stop_ids=list(stop_ids)
    )
