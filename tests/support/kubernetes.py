"""A real Kubernetes control plane on loopback: etcd, the API server, the scheduler and the Job controller."""

import secrets
import ssl
import subprocess
from contextlib import ExitStack, contextmanager

import httpx
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support.processes import free_port, kill_tree, server, wait_for
from support.stores import program

_CONTROLLERS = "job,cronjob,serviceaccount,garbagecollector,resourcequota"


class Cluster:
    """`get`, `post`, `patch` and `delete` act as its administrator, under strict validation."""

    def __init__(self, folder, url, token):
        self.folder, self.url = folder, url
        self.certificate, self.key = folder / "certs" / "apiserver.crt", folder / "certs" / "apiserver.key"
        trust = ssl.create_default_context(cafile=self.certificate)
        trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
        login = {"Authorization": f"Bearer {token}"}
        self.http = httpx.Client(base_url=url, verify=trust, headers=login, trust_env=False, timeout=60)
        self.admin_config = self._kubeconfig("admin", token)

    def _kubeconfig(self, name, token):
        file = self.folder / f"{name}.kubeconfig"
        settings = {
            "clusters": [
                {"name": "c", "cluster": {"server": self.url, "certificate-authority": str(self.certificate)}}
            ],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u"}}],
        }
        file.write_text(yaml.safe_dump({"apiVersion": "v1", "kind": "Config", "current-context": "test"} | settings))
        return file

    def account_config(self, namespace, name):
        """A kubeconfig with just the rights of that service account."""
        issued = self.post(f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token", {"spec": {}})
        return self._kubeconfig(f"{namespace}-{name}", issued["status"]["token"])

    def _call(self, method, path, value=None, **options):
        response = self.http.request(method, path, json=value, params={"fieldValidation": "Strict"}, **options)
        if response.status_code == 404:
            return None
        assert response.is_success, response.text
        return response.json()

    def get(self, path):
        return self._call("GET", path)

    def post(self, path, value):
        return self._call("POST", path, value)

    def patch(self, path, value):
        return self._call("PATCH", path, value, headers={"Content-Type": "application/merge-patch+json"})

    def delete(self, path, **options):
        return self._call("DELETE", path, options)


@contextmanager
def _daemon(command, log):
    with open(log, "ab") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        yield
    finally:
        kill_tree(process)


@contextmanager
def control_plane(folder):
    token, key = secrets.token_hex(16), folder / "accounts.key"
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    key.write_bytes(ec.generate_private_key(ec.SECP256R1()).private_bytes(*form))
    store_port, port = free_port(), free_port()
    store, peers = f"http://127.0.0.1:{store_port}", f"http://127.0.0.1:{free_port()}"
    etcd = [
        *(program("etcd"), f"--data-dir={folder}/etcd", f"--initial-cluster=default={peers}"),
        *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
        *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
    ]
    api = [
        *(program("kube-apiserver"), f"--etcd-servers={store}", f"--cert-dir={folder}/certs", f"--secure-port={port}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *(f"--token-auth-file={folder}/tokens.csv", "--authorization-mode=RBAC"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        *("--service-account-issuer=lakemill-test", "--service-cluster-ip-range=10.0.0.0/24"),
        "--kubelet-preferred-address-types=InternalIP",
    ]
    with ExitStack() as stack:
        stack.enter_context(server(etcd, store_port, folder / "etcd.log"))
        stack.enter_context(server(api, port, folder / "apiserver.log"))
        wait_for((folder / "certs" / "apiserver.key").exists, "the API server's certificate")
        cluster = Cluster(folder, f"https://127.0.0.1:{port}", token)
        wait_for(lambda: cluster.http.get("/readyz").is_success, "the API server")
        common = [f"--kubeconfig={cluster.admin_config}", "--leader-elect=false", "--secure-port=0"]
        for name, *more in (["kube-controller-manager", f"--controllers={_CONTROLLERS}"], ["kube-scheduler"]):
            stack.enter_context(_daemon([program(name), *common, *more], folder / f"{name}.log"))
        yield cluster
