"""A cluster's REST API, in JSON values. The `kubernetes` package finds the credentials: kubectl's, or a pod's own."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from lakemill import extras
from lakemill.config.deployment import Kubernetes
from lakemill.errors import LakemillError, UsageError

Object = dict[str, Any]

_WRITING = {"fieldManager": "lakemill", "fieldValidation": "Strict"}
_QUIET_LOG_SECONDS = 300  # after which the connection may be dead, and is opened again


class NotFound(UsageError):
    pass


class Conflict(LakemillError):
    pass


class Api:
    """A `kind` is an apiVersion and a plural, such as "batch/v1/jobs"."""

    def __init__(self, settings: Kubernetes) -> None:
        self.namespace = settings.namespace
        self._access = access = _find_access(settings.context)
        trust = ssl.create_default_context(cafile=access.ssl_ca_cert)
        trust.verify_flags &= ~ssl.VERIFY_X509_STRICT  # many clusters' own authorities would fail it
        if not access.verify_ssl:
            trust.check_hostname, trust.verify_mode = False, ssl.CERT_NONE
        if access.cert_file:
            trust.load_cert_chain(access.cert_file, access.key_file)
        self._http = httpx.Client(
            base_url=access.host,
            verify=trust,
            proxy=access.proxy or None,
            trust_env=False,
            timeout=30,
            limits=httpx.Limits(max_connections=None),  # one for each pod's log
        )

    def get(self, kind: str, name: str) -> Object | None:
        try:
            return self._call("GET", kind, name)
        except NotFound:
            return None

    def select(self, kind: str, **selectors: str) -> list[Object]:
        return self._call("GET", kind, params=selectors)["items"]

    def create(self, value: Object) -> Object:
        return self._call("POST", _kind_of(value), params=_WRITING, json=value)

    def apply(self, value: Object) -> Object:
        """Create or update, as `kubectl apply --server-side` does."""
        options = {"params": _WRITING | {"force": "true"}, "headers": {"Content-Type": "application/apply-patch+yaml"}}
        return self._call("PATCH", _kind_of(value), value["metadata"]["name"], json=value, **options)

    def delete(self, kind: str, name: str) -> None:
        """The object stays until all that it owns is gone."""
        try:
            self._call("DELETE", kind, name, params={"propagationPolicy": "Foreground"})
        except NotFound:
            return

    def follow_log(self, pod: str) -> Iterator[str]:
        """From the first line that the node still has. Each begins with its time."""
        options = {"params": {"follow": "true", "timestamps": "true"}, "timeout": _QUIET_LOG_SECONDS}
        with self._open("GET", "v1/pods", f"{pod}/log", **options) as response:
            yield from response.iter_lines()

    def _call(self, method: str, kind: str, name: str = "", **options: Any) -> Object:
        with self._open(method, kind, name, **options) as response:
            response.read()
            return response.json()

    @contextmanager
    def _open(self, method: str, kind: str, name: str, **options: Any) -> Iterator[httpx.Response]:
        version, _, plural = kind.rpartition("/")
        scope = "" if plural == "namespaces" else f"/namespaces/{self.namespace}"
        path = f"/{'api' if version == 'v1' else 'apis'}/{version}{scope}/{plural}/{name}".rstrip("/")
        login = {each["key"]: each["value"] for each in self._access.auth_settings().values()}  # renews a token
        options["headers"] = options.get("headers", {}) | login
        if server_name := self._access.tls_server_name:
            options["extensions"] = {"sni_hostname": server_name}
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    raise _refusal(response)
                yield response
        except httpx.HTTPError as error:
            raise LakemillError(
                f"Kubernetes at {self._access.host} does not answer: {error or type(error).__name__}. "
                "Check the cluster and kubernetes.context."
            ) from error


def _find_access(context: str | None) -> Any:
    extras.require("kubernetes")
    from kubernetes import client, config

    access = client.Configuration()
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
            config.load_incluster_config(access)
        else:
            config.load_kube_config(os.environ.get("KUBECONFIG"), context, access)
    except config.ConfigException as error:
        raise UsageError(
            f"Cannot find a Kubernetes cluster: {str(error).rstrip('.')}. Check KUBECONFIG and kubernetes.context."
        ) from None
    return access


def _kind_of(value: Object) -> str:
    kind = value["kind"].lower()
    return f"{value['apiVersion']}/{kind[:-1] + 'ies' if kind.endswith('y') else kind + 's'}"


def _refusal(response: httpx.Response) -> LakemillError:
    response.read()
    try:
        said = response.json()["message"]
    except (ValueError, KeyError, TypeError):
        said = response.text[:500]
    text, status = f"Kubernetes refused: {said.strip().rstrip('.')}.", response.status_code
    if status == 404:
        return NotFound(f"{text} Set kubernetes.namespace, or make it with `lakemill infra deploy`.")
    if status == 409:
        return Conflict(text)
    if status == 403 and "cannot" in said:
        return UsageError(f"{text} Give this identity that right; the Role lakemill-launcher has those for training.")
    if status in (400, 422):
        return UsageError(f"{text} Check the config's cluster and kubernetes sections.")
    return LakemillError(f"{text} Log in again." if status == 401 else text)
