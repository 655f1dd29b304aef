"""A stand-in for a Kubernetes node. It runs each pod's command as a local process, and serves its status and log."""

import base64
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from support.containers import Container, own_address

NAME = "played"
_IMAGE = {"executor": str(Path(__file__).parents[2] / "infra" / "docker" / "spark-executor.sh")}


class Kubelet:
    """`containers` holds every one that was started, by its pod's uid, and `pods` those pods as they then were."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._told_to_stop, self._addresses = set(), {}
        self.containers, self.pods = {}, {}

    def of(self, job):
        """A Job's containers, by index."""
        uids = [uid for uid, pod in self.pods.items() if pod["metadata"]["labels"].get("controller-uid") == job]
        return [self.containers[uid] for uid in sorted(uids, key=lambda uid: self.pods[uid]["metadata"]["name"])]

    def look(self):
        for pod in self._cluster.get("/api/v1/pods")["items"]:
            if pod["spec"].get("nodeName") == NAME:
                self._tend(pod)

    def _tend(self, pod):
        metadata = pod["metadata"]
        uid, path = metadata["uid"], f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"
        container, doomed = self.containers.get(uid), "deletionTimestamp" in metadata
        if pod["status"]["phase"] in ("Succeeded", "Failed"):
            if doomed:
                self._cluster.delete(path, gracePeriodSeconds=0)
        elif container is None:
            if doomed:
                self._cluster.patch(f"{path}/status", {"status": {"phase": "Failed"}})
            elif (variables := self._environment(pod)) is not None:
                self.containers[uid], self.pods[uid] = self._start(pod, variables), pod
                self._report(path, pod, "Running", {"running": {}})
        elif (status := container.status) is not None:
            reason = {0: "Completed", 137: "OOMKilled"}.get(status, "Error")
            ended = {"exitCode": status, "reason": reason, "message": container.output[-2048:] if status else ""}
            self._report(path, pod, "Failed" if status else "Succeeded", {"terminated": ended})
        elif doomed and uid not in self._told_to_stop:
            self._told_to_stop.add(uid)
            container.stop()

    def _report(self, path, pod, phase, state):
        [spec] = pod["spec"]["containers"]
        status = {"name": spec["name"], "image": spec["image"], "imageID": "", "restartCount": 0, "state": state}
        self._cluster.patch(
            f"{path}/status", {"status": {"phase": phase, "containerStatuses": [status | {"ready": False}]}}
        )

    def _start(self, pod, variables):
        """Paths in the container are moved into the pod's folder, and its account's token comes as a kubeconfig."""
        spec, metadata, cluster = pod["spec"], pod["metadata"], self._cluster
        [container], folder = spec["containers"], cluster.folder / "pods" / metadata["uid"]
        command = [_IMAGE.get(part, part.replace("$$", "$")) for part in container.get("command") or container["args"]]
        maps = {each["name"]: each["configMap"]["name"] for each in spec["volumes"] if "configMap" in each}
        for mount in (each for each in container["volumeMounts"] if each["name"] in maps):
            (place := folder / mount["name"]).mkdir(parents=True)
            stored = cluster.get(f"/api/v1/namespaces/{metadata['namespace']}/configmaps/{maps[mount['name']]}")
            for name, text in (stored or {}).get("data", {}).items():
                (place / name).write_text(text)
            command = [part.replace(mount["mountPath"], str(place)) for part in command]
        if spec.get("automountServiceAccountToken"):
            variables["KUBECONFIG"] = str(cluster.account_config(metadata["namespace"], spec["serviceAccountName"]))
        return Container(command, variables | {"SPARK_LOCAL_DIRS": str(folder)}, folder / "home")

    def _environment(self, pod):
        """None while something that the pod needs is absent."""
        [container], metadata = pod["spec"]["containers"], pod["metadata"]
        base, variables = f"/api/v1/namespaces/{metadata['namespace']}", {}
        fields = {f"metadata.labels['{key}']": value for key, value in metadata["labels"].items()}
        fields |= {"metadata.name": metadata["name"], "status.podIP": "127.0.0.1"}

        def secret(name):
            stored = self._cluster.get(f"{base}/secrets/{name}") or {}
            return {key: base64.b64decode(value).decode() for key, value in stored["data"].items()}

        with suppress(KeyError):
            for each in container.get("envFrom", []):
                variables |= secret(each["secretRef"]["name"])
            for each in container["env"]:
                match each:
                    case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                        variables[each["name"]] = secret(name)[key]
                    case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                        variables[each["name"]] = fields[path]
                    case {"value": value}:
                        variables[each["name"]] = value
            if main := variables.get("LAKEMILL_MAIN_NODE"):
                variables["LAKEMILL_MAIN_NODE"] = self._resolve(base, main)
            return variables

    def _resolve(self, base, name):
        """As in cluster DNS, HOST.SERVICE is the selected pod of a headless Service that has those two names."""
        host, _, subdomain = name.partition(".")
        service = (self._cluster.get(f"{base}/services/{subdomain}") or {})["spec"]
        for pod in self._cluster.get(f"{base}/pods")["items"]:
            named = (pod["spec"].get("hostname"), pod["spec"].get("subdomain")) == (host, subdomain)
            if (
                named
                and service["clusterIP"] == "None"
                and service["selector"].items() <= pod["metadata"]["labels"].items()
            ):
                return self._addresses.setdefault(pod["metadata"]["uid"], own_address())
        raise KeyError(name)


def _log_server(cluster, kubelet):
    """The API server asks here for /containerLogs/NAMESPACE/POD/CONTAINER."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.split("/")[3]
            [uid] = [uid for uid, pod in kubelet.pods.items() if pod["metadata"]["name"] == name]
            container, sent, ended = kubelet.containers[uid], 0, False
            self.send_response(200)
            self.end_headers()
            with suppress(OSError):
                while not ended:
                    ended = container.status is not None
                    for when, line in container.lines[sent:]:
                        self.wfile.write(f"{datetime.fromtimestamp(when, UTC):%FT%T.%f}000Z {line}\n".encode())
                        sent += 1
                    time.sleep(0.1)

        def log_message(self, *_):
            pass

    logs, tls = ThreadingHTTPServer(("127.0.0.1", 0), Handler), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cluster.certificate, cluster.key)
    logs.socket = tls.wrap_socket(logs.socket, server_side=True)
    return logs


@contextmanager
def played_node(cluster):
    """It has CPUs and memory to spare, and no GPU."""
    kubelet, ended = Kubelet(cluster), threading.Event()
    logs, room = _log_server(cluster, kubelet), {"cpu": "64", "memory": "512Gi", "pods": "100"}
    status = {
        "capacity": room,
        "allocatable": room,
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": logs.server_port}},
    }
    cluster.post("/api/v1/nodes", {"metadata": {"name": NAME}, "status": status})
    cluster.patch(f"/api/v1/nodes/{NAME}", {"spec": {"taints": None}})

    def keep_looking():
        while not ended.wait(0.3):
            kubelet.look()

    looking = threading.Thread(target=keep_looking, daemon=True)
    looking.start()
    threading.Thread(target=logs.serve_forever, daemon=True).start()
    try:
        yield kubelet
    finally:
        ended.set()
        looking.join()
        logs.shutdown()
        for container in kubelet.containers.values():
            container.kill()
