"""Reading and writing a cluster's objects with the `kubernetes` package, whose failures become lakemill's errors.

Objects stay JSON values, so that the API server is the one to judge a field. The package is imported only when a
cluster is reached: rendering manifests does not need it.
"""

import json
import os
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from lakemill import extras
from lakemill.config.deployment import Kubernetes
from lakemill.errors import LakemillError, UsageError

Object = dict[str, Any]

_REQUEST_SECONDS = 30
_QUIET_LOG_SECONDS = 300  # after which the connection may be dead, and is opened again
_POOLED_CONNECTIONS = 1024  # one for each pod's log
# The apiVersion and plural of each kind in use. The client could discover them, but would do so without a timeout.
_KINDS = {
    "ConfigMap": ("v1", "configmaps"),
    "CronJob": ("batch/v1", "cronjobs"),
    "Event": ("v1", "events"),
    "Job": ("batch/v1", "jobs"),
    "Namespace": ("v1", "namespaces"),
    "NetworkPolicy": ("networking.k8s.io/v1", "networkpolicies"),
    "Pod": ("v1", "pods"),
    "Role": ("rbac.authorization.k8s.io/v1", "roles"),
    "RoleBinding": ("rbac.authorization.k8s.io/v1", "rolebindings"),
    "Secret": ("v1", "secrets"),
    "Service": ("v1", "services"),
    "ServiceAccount": ("v1", "serviceaccounts"),
}


class NotFound(UsageError):
    """The object, or its namespace, does not exist."""


class Conflict(LakemillError):
    """The object exists already, or another writer has changed it."""


class Api:
    """The objects of the configured namespace, by kind and name. The credentials are kubectl's, or a pod's own."""

    def __init__(self, settings: Kubernetes) -> None:
        self.namespace = settings.namespace
        self._client = _connect(settings.context)

    def get(self, kind: str, name: str) -> Object | None:
        try:
            return self._call(self._client.get, kind, name=name)
        except NotFound:
            return None

    def select(self, kind: str, *, labels: str | None = None, fields: str | None = None) -> list[Object]:
        """List the objects that match a label selector and a field selector."""
        return self._call(self._client.get, kind, label_selector=labels, field_selector=fields)["items"]

    def create(self, value: Object) -> Object:
        return self._write(self._client.create, value)

    def apply(self, value: Object) -> Object:
        """Create or update, as `kubectl apply --server-side` does."""
        return self._write(self._client.server_side_apply, value, force_conflicts=True)

    def delete(self, kind: str, name: str) -> None:
        """Ask for an object's deletion, if it exists. It stays until all that it owns is gone."""
        with suppress(NotFound):
            self._call(self._client.delete, kind, name=name, propagation_policy="Foreground")

    def follow_log(self, pod: str) -> Iterator[str]:
        """Yield a pod's lines as it prints them, from the first that its node still has. Each begins with its time."""
        with self._errors():
            response = self._client.request(
                "GET",
                f"{self._resource('Pod').path(pod, self.namespace)}/log",
                query_params=[("follow", "true"), ("timestamps", "true")],
                serialize=False,
                _request_timeout=(_REQUEST_SECONDS, _QUIET_LOG_SECONDS),
            )
            with closing(response):
                for line in response:
                    yield line.decode(errors="replace").rstrip("\r\n")

    def _write(self, verb: Any, value: Object, **options: Any) -> Object:
        strict = [("fieldValidation", "Strict")]  # by default, a misspelt field is dropped
        return self._call(verb, value["kind"], body=value, field_manager="lakemill", query_params=strict, **options)

    def _call(self, verb: Any, kind: str, **options: Any) -> Object:
        options |= {"namespace": self.namespace, "serialize": False}
        with self._errors():
            return json.loads(verb(self._resource(kind), _request_timeout=(_REQUEST_SECONDS,) * 2, **options).data)

    def _resource(self, kind: str) -> Any:
        from kubernetes.dynamic import Resource

        api_version, plural = _KINDS[kind]
        group, _, version = api_version.rpartition("/")
        return Resource("apis" if group else "api", group, version, kind, namespaced=kind != "Namespace", name=plural)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        from kubernetes.client import ApiException
        from urllib3.exceptions import HTTPError

        try:
            yield
        except (ApiException, HTTPError) as error:
            if getattr(error, "status", 0):
                raise _refusal(error) from None
            cause = str(getattr(error, "reason", None) or error).splitlines()[-1]  # TLS fails with the status 0
            raise LakemillError(
                f"Kubernetes at {self._client.configuration.host} does not answer: {cause}. "
                "Check the cluster and kubernetes.context."
            ) from error


def _connect(context: str | None) -> Any:
    extras.require("kubernetes")
    from kubernetes import client, config, dynamic

    settings = client.Configuration()
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
            config.load_incluster_config(settings)
        else:
            config.load_kube_config(os.environ.get("KUBECONFIG"), context, settings)
    except config.ConfigException as error:
        raise UsageError(
            f"Cannot find a Kubernetes cluster: {str(error).rstrip('.')}. Check KUBECONFIG and kubernetes.context."
        ) from None
    settings.retries, settings.connection_pool_maxsize = False, _POOLED_CONNECTIONS  # the callers do the retrying
    transport = client.ApiClient(settings)
    # From Python 3.13, certificates are checked more strictly than many clusters' own authorities can bear.
    trust = ssl.create_default_context(cafile=settings.ssl_ca_cert)
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
    trust.check_hostname = settings.verify_ssl
    transport.rest_client.pool_manager.connection_pool_kw["ssl_context"] = trust
    return dynamic.DynamicClient(transport, discoverer=lambda *_: None)


def _refusal(error: Any) -> LakemillError:
    """Turn the API server's answer into an error that names the remedy."""
    body = error.body.decode(errors="replace") if isinstance(error.body, bytes) else error.body or ""
    try:
        said = json.loads(body)["message"]
    except (ValueError, KeyError, TypeError):
        said = body[:500]
    text, status = f"Kubernetes refused: {said.strip().rstrip('.')}.", error.status
    if status == 404:
        return NotFound(f"{text} Set kubernetes.namespace, or make it with `lakemill infra deploy`.")
    if status == 409:
        return Conflict(text)
    if status == 403 and "cannot" in said:
        return UsageError(f"{text} Give this identity that right; the Role lakemill-launcher has those for training.")
    if status in (400, 422):
        return UsageError(f"{text} Check the config's cluster and kubernetes sections.")
    return LakemillError(f"{text} Log in again." if status == 401 else text)
