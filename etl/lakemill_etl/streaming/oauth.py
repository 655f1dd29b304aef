"""Tokens for SASL/OAUTHBEARER, by OAuth's client credentials grant."""

import time
from urllib.parse import quote_plus

import httpx
from kafka.net.sasl.oauth import AbstractTokenProvider

from lakemill import secrets
from lakemill.config.sources import Source
from lakemill.errors import LakemillError

_SHARE_OF_LIFETIME = 0.5  # brokers ask again at 85%, and must then be given a new token
_DEFAULT_SECONDS = 60


class ClientCredentials(AbstractTokenProvider):
    def __init__(self, source: Source) -> None:
        assert source.kafka and source.kafka.oauth
        self._source, self._oauth, self._timeout = source.name, source.kafka.oauth, source.kafka.timeout_seconds
        self._token, self._renew_at = "", 0.0
        self.token()  # kafka-python would report a failure here as a broker that does not answer

    def token(self) -> str:
        if time.monotonic() >= self._renew_at:
            self._token, seconds = self._fetch()
            self._renew_at = time.monotonic() + seconds * _SHARE_OF_LIFETIME
            secrets.remember(self._token, "token")
        return self._token

    def extensions(self) -> dict[str, str]:
        return self._oauth.extensions

    def _fetch(self) -> tuple[str, float]:
        oauth = self._oauth
        form = {"grant_type": "client_credentials"} | ({"scope": oauth.scope} if oauth.scope else {})
        login = quote_plus(oauth.client_id), quote_plus(oauth.client_secret or "")
        try:
            reply = httpx.post(oauth.token_url, data=form, auth=login, timeout=self._timeout)
            if reply.is_success:
                return reply.json()["access_token"], float(reply.json().get("expires_in", _DEFAULT_SECONDS))
            cause = f"it answered {reply.status_code} {reply.reason_phrase}"
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
        except (ValueError, KeyError, TypeError):
            cause = "its answer holds no access_token"
        raise LakemillError(
            secrets.scrub(
                f"Cannot get a token from {oauth.token_url}: {cause}. "
                f'Check token_url, client_id, client_secret and scope in kafka.oauth of source "{self._source}".'
            )
        )
