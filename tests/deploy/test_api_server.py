"""The examples, before a real kube-apiserver. It and etcd must be on PATH."""

import contextlib
import json
import secrets
import shutil
import subprocess

import pytest
import requests
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.kuberay import free_port, groups_of, manifest, read_crd
from tests.support.server import ROOT, wait_for

pytestmark = pytest.mark.long

RAY = "/apis/ray.io/v1/namespaces/strict"
EXAMPLES = sorted((ROOT / "deploy/examples").glob("*.yaml"))


class ApiServer:
    def __init__(self, url, token, certificate):
        self.url, self.certificate = url, certificate
        self.http = requests.Session()
        self.http.trust_env = False
        self.http.verify = str(certificate)
        self.http.headers["authorization"] = f"Bearer {token}"

    def has(self, path):
        with contextlib.suppress(requests.ConnectionError):
            return self.certificate.exists() and self.http.get(self.url + path, timeout=60).ok

    def create(self, path, text, **query):
        """Takes YAML as text, so that the server's own parser reads it."""
        return self.http.post(
            self.url + path,
            text.encode(),
            params={"fieldValidation": "Strict", **query},
            headers={"content-type": "application/yaml"},
            timeout=120,
        )


@contextlib.contextmanager
def running(log, program, **flags):
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    with log.open("w") as output:
        process = subprocess.Popen([program, *words], stdout=output, stderr=output)
    try:
        yield
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    if not (shutil.which("etcd") and shutil.which("kube-apiserver")):
        pytest.skip("etcd and kube-apiserver are not on PATH")
    crds = [read_crd(plural) for plural in ("rayservices", "rayjobs")]
    folder, token, port = tmp_path_factory.mktemp("kube"), secrets.token_hex(16), free_port()
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    (folder / "key").write_bytes(key)
    etcd = running(
        folder / "etcd.log",
        "etcd",
        data_dir=folder / "etcd",
        listen_client_urls=clients,
        advertise_client_urls=clients,
        listen_peer_urls=peers,
        initial_advertise_peer_urls=peers,
        initial_cluster=f"default={peers}",
    )
    server = running(
        folder / "apiserver.log",
        "kube-apiserver",
        etcd_servers=clients,
        bind_address="127.0.0.1",
        advertise_address="127.0.0.1",
        # The reconciler refuses to advertise loopback.
        endpoint_reconciler_type="none",
        secure_port=port,
        cert_dir=folder,
        token_auth_file=folder / "tokens",
        service_account_issuer="podserve-tests",
        service_account_key_file=folder / "key",
        service_account_signing_key_file=folder / "key",
        service_cluster_ip_range="10.0.0.0/24",
        # No controller runs to make service accounts.
        disable_admission_plugins="ServiceAccount",
    )
    with etcd, server:
        api = ApiServer(f"https://127.0.0.1:{port}", token, folder / "apiserver.crt")
        wait_for(lambda: api.has("/readyz"), f"kube-apiserver, whose log is in {folder}", 300)
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        namespace = {"metadata": {"name": "strict", "labels": labels}}
        api.create("/api/v1/namespaces", json.dumps(namespace)).raise_for_status()
        for crd in crds:
            path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
            api.create(path, json.dumps(crd)).raise_for_status()
        wait_for(lambda: api.has(f"{RAY}/rayjobs") and api.has(f"{RAY}/rayservices"), "the CRDs")
        yield api


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_accepted_and_a_misspelt_one_is_not(api, example):
    text, path = example.read_text(), f"{RAY}/{example.stem}s"
    misspelt = api.create(path, text.replace("numOfHosts", "numHosts"))
    assert misspelt.status_code == 400 and "numHosts" in misspelt.text
    response = api.create(path, text)
    assert response.status_code == 201, response.text


def test_each_pod_is_valid_and_meets_the_restricted_security_standard(api):
    resources = [yaml.safe_load(example.read_text()) for example in EXAMPLES]
    resources.append(manifest("m", "--tpu", "v5p-16", "--spot", "--cache-claim", "models"))
    pods = [group["template"] for each in resources for group in groups_of(each).values()]
    pods.append(resources[0]["spec"]["submitterPodTemplate"])
    for pod in pods:
        pod["metadata"]["name"] = "trial"
        response = api.create("/api/v1/namespaces/strict/pods", json.dumps(pod), dryRun="All")
        assert response.status_code == 201, response.text
