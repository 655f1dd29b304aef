"""A pipeline's standing objects: accounts and rights for the launcher, and a CronJob that runs the whole graph."""

from dataclasses import dataclass

from lakemill.config import Config
from lakemill.errors import UsageError
from lakemill.orchestration.kubernetes import pods
from lakemill.orchestration.kubernetes.api import Api, Object
from lakemill.orchestration.placement import Size, node_size, refuse, scores_on_gpus, scoring_size
from lakemill.orchestration.portable import Portable, as_yaml
from lakemill.orchestration.schedules import kubernetes_cron, schedule_problems
from lakemill.pipeline.graph import STAGES

_RBAC = "rbac.authorization.k8s.io"
_CONFIG_FOLDER = "/etc/lakemill"
# Spark's driver makes its executors, and on stopping deletes whatever of these kinds bears its label.
_SPARK_RULE = {
    "apiGroups": [""],
    "resources": ["pods", "configmaps", "services", "persistentvolumeclaims"],
    "verbs": ["create", "get", "list", "watch", "patch", "delete", "deletecollection"],
}


@dataclass(frozen=True)
class Manifests:
    """The objects that `infra render` writes and `infra deploy` applies for one pipeline."""

    config: Config
    pipeline: list[Object]

    def files(self) -> dict[str, str]:
        return {
            "rbac.yaml": as_yaml(*_shared_objects(self.config.kubernetes.namespace)),
            "pipeline.yaml": as_yaml(*self.pipeline),
        }


def build(pipeline: Portable) -> Manifests:
    """Build a pipeline's objects, or refuse a config that could not run on Kubernetes."""
    config = pipeline.config
    refuse(pipeline.problems + _problems(pipeline), "run on Kubernetes")
    metadata = {"name": pods.object_name(config), "namespace": config.kubernetes.namespace}
    settings = _object("v1", "ConfigMap", metadata, data={"lakemill.yaml": as_yaml(pipeline.values)})
    spark = (
        _launcher_role(metadata | {"name": "lakemill-spark"}, [_SPARK_RULE]) if config.spark.master[:3] == "k8s" else []
    )
    return Manifests(config, [settings, *spark, _object("batch/v1", "CronJob", metadata, spec=_cron_job(config))])


def deploy(manifests: Manifests) -> dict[str, str]:
    """Create or update the objects, and the namespace if it is absent. Return the names that start a run."""
    config = manifests.config
    api, namespace = Api(config.kubernetes), config.kubernetes.namespace
    if api.get("Namespace", namespace) is None:
        api.create(_object("v1", "Namespace", {"name": namespace}))
    for value in _shared_objects(namespace) + manifests.pipeline:
        api.apply(value)
    return {"Namespace": namespace, "CronJob": pods.object_name(config)}


def _shared_objects(namespace: str) -> list[Object]:
    """Build the accounts, rights and network policy that the launcher needs. A namespace's pipelines share them."""
    launcher, node = ({"name": name, "namespace": namespace} for name in (pods.LAUNCHER_ACCOUNT, pods.NODE_ACCOUNT))
    rules = [
        {"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["create", "get", "delete"]},
        {"apiGroups": [""], "resources": ["services"], "verbs": ["create", "patch"]},
        {"apiGroups": [""], "resources": ["secrets"], "verbs": ["create"]},  # for the sync token
        {"apiGroups": [""], "resources": ["pods", "events"], "verbs": ["list"]},
        {"apiGroups": [""], "resources": ["pods/log"], "verbs": ["get"]},
    ]
    # torch's rendezvous and collectives have no authentication.
    training = {"podSelector": {"matchLabels": pods.labels("training")}}
    only_peers = training | {"policyTypes": ["Ingress"], "ingress": [{"from": [training]}]}
    return [
        _object("v1", "ServiceAccount", launcher),
        _object("v1", "ServiceAccount", node),
        *_launcher_role(launcher, rules),
        _object("networking.k8s.io/v1", "NetworkPolicy", node, spec=only_peers),
    ]


def _launcher_role(role: dict[str, str], rules: list[Object]) -> list[Object]:
    """Build a Role with these rules, and bind it to the launcher's service account."""
    account = {"kind": "ServiceAccount", "name": pods.LAUNCHER_ACCOUNT, "namespace": role["namespace"]}
    reference = {"apiGroup": _RBAC, "kind": "Role", "name": role["name"]}
    return [
        _object(f"{_RBAC}/v1", "Role", role, rules=rules),
        _object(f"{_RBAC}/v1", "RoleBinding", role, roleRef=reference, subjects=[account]),
    ]


def _object(version: str, kind: str, metadata: dict[str, str], **body: object) -> Object:
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def _problems(pipeline: Portable) -> list[str]:
    config = pipeline.config
    problems = [
        f"{key} uses the secret ${{{name}}}, which pods would lack. Name a Secret that has it in kubernetes.env_from."
        for name, key in pipeline.variables.items()
        if not config.kubernetes.env_from
    ]
    if config.train.launcher == "batch":
        problems.append("train.launcher is batch, whose queues belong to the AWS target. Use kubernetes.")
    return problems + schedule_problems(config.retrain.schedule, kubernetes_cron)


def _cron_job(config: Config) -> Object:
    trains_here, schedule = config.train.launcher == "local", config.retrain.schedule
    gpus = [node_size(config).gpus * trains_here, scoring_size(config).gpus * scores_on_gpus(config)]
    size = Size(config.cluster.cpus, config.cluster.memory_gib, max(gpus))
    command = ["lakemill", "run", "--config", f"{_CONFIG_FOLDER}/lakemill.yaml"]
    pod = pods.pod_spec(config, pods.LAUNCHER_ACCOUNT, command, size, {})
    pod |= pods.placement(config) if trains_here or size.gpus else {}
    if not config.spark.master.startswith("local"):
        # Executors call the driver back, and DNS does not know a pod's name.
        address = {"name": "SPARK_LOCAL_HOSTNAME", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        pod["containers"][0]["env"].append(address)
    pod["volumes"].append({"name": "config", "configMap": {"name": pods.object_name(config)}})
    pod["containers"][0]["volumeMounts"].append({"name": "config", "mountPath": _CONFIG_FOLDER, "readOnly": True})
    rules = [
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [UsageError.exit_status]}},
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
    ]
    job = {
        "backoffLimit": max(stage.retries for stage in STAGES),
        "podFailurePolicy": {"rules": rules},
        "template": {"metadata": {"labels": pods.labels("pipeline")}, "spec": pod},
    }
    return {
        # A CronJob must have a schedule. A suspended one is still the pattern for `kubectl create job --from`.
        "schedule": kubernetes_cron(schedule) if schedule else "0 0 1 1 *",
        "suspend": not schedule,
        "timeZone": "Etc/UTC",
        "concurrencyPolicy": "Forbid",
        "startingDeadlineSeconds": 3600,
        "jobTemplate": {"spec": job},
    }
