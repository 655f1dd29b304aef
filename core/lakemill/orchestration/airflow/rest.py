"""Starting and following DAG runs through Airflow's REST API."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlparse

import httpx

from lakemill import secrets
from lakemill.errors import LakemillError, UsageError

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_POLLS = 2.0
_SECONDS_OF_PATIENCE = 120.0  # a wait outlives a restart of the API server


@dataclass(frozen=True)
class Login:
    url: str
    username: str
    password: str = field(repr=False)


class AirflowUnreachable(LakemillError):
    pass


class AirflowApi:
    def __init__(self, login: Login) -> None:
        self._login = login
        self.url = secrets.without_login(login.url).rstrip("/")
        is_local = urlparse(login.url).hostname in ("127.0.0.1", "localhost")
        self._http = httpx.Client(base_url=login.url, timeout=60, trust_env=not is_local)
        self._token: str | None = None

    def dag(self, dag_id: str) -> dict[str, Any] | None:
        response = self._request("GET", f"/api/v2/dags/{dag_id}")
        return None if response.status_code == 404 else self._value(response)

    def trigger(self, dag_id: str, conf: Mapping[str, Any]) -> str:
        dag = self.dag(dag_id)
        if dag is None or dag.get("is_stale"):
            raise UsageError(f"Airflow at {self.url} has no DAG {dag_id}. Check that its DAG file lists this config.")
        if dag["is_paused"]:
            raise UsageError(f"{dag_id} is paused, so a run would not start. Unpause it at {self.url}/dags/{dag_id}")
        body = {"logical_date": None, "conf": dict(conf)}
        return self._value(self._request("POST", f"/api/v2/dags/{dag_id}/dagRuns", json=body))["dag_run_id"]

    def run_url(self, dag_id: str, run_id: str) -> str:
        return f"{self.url}/dags/{dag_id}/runs/{quote(run_id, safe='')}"

    def wait(self, dag_id: str, run_id: str) -> str:
        """Log each task's progress, and return the run's final state."""
        path = f"/api/v2/dags/{dag_id}/dagRuns/{quote(run_id, safe='')}"
        seen: dict[str, str] = {}
        last_answer = time.monotonic()
        while True:
            try:
                state = self._value(self._request("GET", path))["state"]
                tasks = self._value(self._request("GET", f"{path}/taskInstances"))["task_instances"]
                last_answer = time.monotonic()
            except AirflowUnreachable:
                if time.monotonic() - last_answer > _SECONDS_OF_PATIENCE:
                    raise
                state, tasks = "unknown", []
            for task in sorted(tasks, key=lambda task: task["start_date"] or ""):
                if task["state"] not in (None, "scheduled", "queued", "upstream_failed", seen.get(task["task_id"])):
                    seen[task["task_id"]] = task["state"]
                    log.info("%-13s  %s", task["task_id"], task["state"])
            if state in ("success", "failed"):
                return state
            time.sleep(_SECONDS_BETWEEN_POLLS)

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            for _ in range(2):  # a token may expire during a long wait
                self._token = self._token or self._log_in()
                response = self._http.request(
                    method, path, headers={"Authorization": f"Bearer {self._token}"}, **options
                )
                if response.status_code not in (401, 403):
                    break
                self._token = None
        except httpx.TransportError as error:
            raise AirflowUnreachable(
                f"Airflow at {self.url} does not answer ({error}). Start it with `lakemill up`, or check airflow.url."
            ) from error
        return response

    def _log_in(self) -> str:
        login = {"username": self._login.username, "password": self._login.password}
        response = self._http.post("/auth/token", json=login)
        if response.status_code in (400, 401, 403):
            raise UsageError(f"Airflow at {self.url} refused the login. Check airflow.username and airflow.password.")
        return self._value(response)["access_token"]

    def _value(self, response: httpx.Response) -> dict[str, Any]:
        if response.is_server_error:
            raise AirflowUnreachable(f"Airflow at {self.url} answered with status {response.status_code}. See its log.")
        try:
            value = response.json()
        except ValueError:
            raise UsageError(f"{self.url} does not answer like Airflow 3's API server. Check airflow.url.") from None
        if not response.is_success:
            raise UsageError(f"Airflow refused (status {response.status_code}): {value.get('detail', value)}")
        return value
