import re
import subprocess

import grpc
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

import regraft
from support import certificates
from support.graphs import relu_graph
from support.servers import ROOT, command, serve, tool


def pod_of(overlay, kind):
    rendered = subprocess.check_output(
        [tool("kubectl"), "kustomize", ROOT / "k8s/overlays" / overlay]
    )
    return next(d for d in yaml.safe_load_all(rendered) if d["kind"] == kind)["spec"]["template"][
        "spec"
    ]


def test_every_metric_in_the_alerts_dashboard_autoscaler_and_docs_exists(server, client):
    client.transform(relu_graph())
    exported = {name for f in server.families() for name in (f.name, *(s.name for s in f.samples))}
    files = [*(ROOT / "k8s/components").rglob("*.*"), ROOT / "docs/deploy.md"]
    used = {name for path in files for name in re.findall(r"\bregraft_[a-z_]+", path.read_text())}
    assert len(used) > 15 and used - exported == set()


def test_the_manifests_command_lines_start_a_server_and_a_batch_that_calls_it(tmp_path):
    (container,), (job,) = (
        pod_of("production", "Deployment")["containers"],
        pod_of("batch", "Job")["containers"],
    )
    for folder in ("tls", "tokens", "incoming"):
        (tmp_path / folder).mkdir()
    certificates.issue(tmp_path / "tls", "tls")
    (tmp_path / "tokens/tokens").write_text("secret\n")
    (tmp_path / "incoming/relu.pb").write_bytes(relu_graph().SerializeToString())

    def local(words):
        """Only what a pod would supply is replaced: addresses, mounts, the bucket and the GPU."""
        swaps = {
            r"0\.0\.0\.0:\d+": "127.0.0.1:0",
            "/etc/regraft|s3://models": str(tmp_path),
            "=/spool": f"={tmp_path}/spool",
            "=gpu": "=auto",
        }
        for old, new in swaps.items():
            words = [re.sub(old, new, word) for word in words]
        return words

    assert container["args"][0] == "serve"
    with serve(tmp_path, *local(container["args"][1:])) as server:
        ready = next(entry for entry in server.log() if entry["message"] == "ready")
        with grpc.insecure_channel(ready["health_listen"]) as channel:
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                asked = container[probe]["grpc"]
                assert f"--health-listen=0.0.0.0:{asked['port']}" in container["args"]
                request = health_pb2.HealthCheckRequest(service=asked.get("service", ""))
                assert (
                    health_pb2_grpc.HealthStub(channel).Check(request).status
                    == health_pb2.HealthCheckResponse.SERVING
                )
        words = [w for w in local(job["args"]) if not w.startswith("--server")]
        environment = {
            "REGRAFT_SERVER": server.address,
            "REGRAFT_CA_FILE": str(tmp_path / "tls/ca.crt"),
        }
        assert [
            command(*words, JOB_COMPLETION_INDEX=str(i), **environment).returncode for i in range(4)
        ] == [0] * 4
    assert (
        regraft.Report.load(tmp_path / "optimized/_regraft/reports/relu.pb.json").verdict
        == "equivalent"
    )
