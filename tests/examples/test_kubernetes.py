"""The manifest, against Kubernetes' own API server on loopback. It has no nodes, so nothing is run."""

import os
import re
import secrets
import subprocess
from contextlib import ExitStack

import pytest
import yaml

from tests.examples.scripts import JOBS, require, run
from tests.support.launchers import wait_for
from tests.support.ranks import ROOT, free_port

MANIFEST = JOBS / "kubernetes.yaml"


def with_rdma():
    return re.sub(r"# (?= *(rdma/|securityContext:|capabilities:))", "", MANIFEST.read_text())


@pytest.fixture
def kubectl(tmp_path):
    require("etcd", "kube-apiserver", "kubectl", "openssl")
    store, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    token = secrets.token_hex()
    (tmp_path / "tokens").write_text(f"{token},test,1,system:masters\n")
    run("openssl", "genrsa", "-out", tmp_path / "key", "2048").check_returncode()
    servers = f"""
        etcd --data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store}
            --listen-peer-urls={peers} --initial-advertise-peer-urls={peers}
            --initial-cluster=default={peers};
        kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
            --secure-port={port} --endpoint-reconciler-type=none --cert-dir=. --token-auth-file=tokens
            --service-account-key-file=key --service-account-signing-key-file=key
            --service-account-issuer=test
    """
    client = [f"--server=https://127.0.0.1:{port}", f"--token={token}", f"--kubeconfig={os.devnull}"]
    client += ["--certificate-authority=apiserver.crt", "--cache-dir=cache"]

    def kubectl(*arguments):
        return run("kubectl", *client, *arguments, cwd=tmp_path)

    with ExitStack() as stack:
        for command in servers.split(";"):
            server = stack.enter_context(subprocess.Popen(command.split(), cwd=tmp_path))
            stack.callback(server.kill)
        wait_for(lambda: kubectl("get", "namespace", "default").returncode == 0, seconds=180, interval=2)
        yield kubectl


@pytest.mark.slow
def test_the_api_server_accepts_the_manifest_and_refuses_a_misspelt_one(kubectl, tmp_path):
    check = "apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename"
    result = kubectl(*check, MANIFEST)
    assert result.returncode == 0 and result.stdout.count("created") == 2, result.stderr
    (tmp_path / "rdma.yaml").write_text(with_rdma())
    assert kubectl(*check, "rdma.yaml").returncode == 0
    (tmp_path / "wrong.yaml").write_text(MANIFEST.read_text().replace("onExitCodes", "onExitCode"))
    assert "unknown field" in kubectl(*check, "wrong.yaml").stderr


def test_what_the_manifest_must_state_twice_agrees():
    service, job = yaml.safe_load_all(MANIFEST.read_text())
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    variables = {entry["name"]: entry["value"] for entry in container["env"]}
    assert job["spec"]["completions"] == job["spec"]["parallelism"] == int(variables["NODES"])
    assert container["resources"]["limits"]["nvidia.com/gpu"] == int(variables["GPUS_PER_NODE"])
    assert variables["MASTER_ADDR"] == f"{job['metadata']['name']}-0.{service['metadata']['name']}"
    assert pod["subdomain"] == service["metadata"]["name"]
    for script in container["args"]:
        assert os.access(ROOT / script.removeprefix("/opt/dirgeo/"), os.X_OK)


def test_the_lines_for_infiniband_work_when_uncommented():
    _, job = yaml.safe_load_all(with_rdma())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 8, "rdma/rdma_shared_device_a": 1}
    assert container["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
