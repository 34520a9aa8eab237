"""deploy/helm/umbel, installed on a real API server."""

import contextlib
from pathlib import Path

import httpx
import pytest

from deploy.docker import docker
from deploy.federation import HTTP_RELEASE, RemoteUmbel, Training
from deploy.kubernetes import CHART, ApiServer, Namespace, run_pod
from deploy.replicated import replicated_project
from harness import UMBEL, Sandbox, report_in, wait_until, write_app

pytestmark = [pytest.mark.kubernetes, pytest.mark.xdist_group("deploy")]

SINGLE = {"image": {"repository": "example.org/umbel"}, "tls": {"secretName": "tls"}}
STORES = {
    "database": {
        "url": "postgres://umbel@postgres/umbel?sslmode=disable",
        "passwordSecret": {"name": "postgres"},
    },
    "s3": {"url": "s3://umbel/blobs", "endpoint": "http://garage:3900", "secretName": "s3"},
}
HOSPITAL = {"namespaceSelector": {"matchLabels": {"site": "hospital"}}}
PROMETHEUS = {
    "namespaceSelector": {},
    "podSelector": {"matchLabels": {"app.kubernetes.io/name": "prometheus"}},
}
NODES = {"pods": 2, "virtual": 5, "secretName": "nodes"}
EVERYTHING = SINGLE | STORES
EVERYTHING |= {
    "replicas": 2,
    "tls": {"enabled": False},
    "service": {"protocol": "grpc", "type": "LoadBalancer", "annotations": {"a": "b"}},
    "superexec": {"image": "flower", "legacy": True, "extraArgs": ["--a: b"]},
    "networkPolicy": {"nodes": [HOSPITAL], "superexecs": [HOSPITAL]},
    "istio": {"enabled": True, "nodes": [{"namespaces": ["hospital"]}]},
    "extraArgs": ["--answer-timeout=1h"],
    "extraEnv": [{"name": "FLWR_LOG_LEVEL", "value": "DEBUG"}],
    "extraVolumes": [{"name": "oidc", "configMap": {"name": "oidc"}}],
    "extraVolumeMounts": [{"name": "oidc", "mountPath": "/etc/oidc"}],
    "podAnnotations": {"a": "b"},
}


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("kubernetes")) as sandbox:
        server = ApiServer(sandbox)
        definition = Path(__file__).with_name("authorization-policy-crd.yaml")
        server.call("kubectl", "create", "-f", definition).expect(0)
        server.call("kubectl", "wait", "--for=condition=established", "-f", definition).expect(0)
        yield server


@pytest.fixture
def namespace(api_server):
    return Namespace(api_server)


def selected(pods, labels):
    return [
        name for name, pod in pods.items() if labels.items() <= pod["metadata"]["labels"].items()
    ]


@pytest.mark.parametrize("values", [SINGLE, EVERYTHING], ids=["single", "everything"])
def test_it_is_valid_and_its_pods_are_admitted_as_restricted(namespace, values):
    namespace.install(values).expect(0)
    manifest = namespace.helm("get", "manifest", "umbel").expect(0).stdout
    namespace.apply_strictly(manifest).expect(0)

    pods = {d["metadata"]["name"]: d["spec"]["template"] for d in namespace.all("deployments")}
    assert pods.keys() == {"umbel", "umbel-superexec"}
    for name, pod in pods.items():
        pod_manifest = pod | {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}}
        namespace.create(pod_manifest, "--dry-run=server").expect(0)

    ports = {p["name"]: p["containerPort"] for p in pods["umbel"]["spec"]["containers"][0]["ports"]}
    for service in namespace.all("services"):
        assert selected(pods, service["spec"]["selector"]) == ["umbel"]
        for port in service["spec"]["ports"]:
            assert ports[port["targetPort"]] == port["port"]
            assert port["name"] == f"{port['appProtocol']}-{port['targetPort']}"
    has_replicas = values is EVERYTHING
    assert len(namespace.all("persistentvolumeclaims")) == (not has_replicas)
    budgets = [budget["spec"]["selector"] for budget in namespace.all("poddisruptionbudgets")]
    assert [selected(pods, b["matchLabels"]) for b in budgets] == [["umbel"]] * has_replicas


def test_the_policies_admit_each_caller_to_its_own_port(namespace):
    namespace.install(EVERYTHING).expect(0)
    pods = {d["metadata"]["name"]: d["spec"]["template"] for d in namespace.all("deployments")}

    def named(peer):
        is_own = "namespaceSelector" not in peer
        return selected(pods, peer["podSelector"]["matchLabels"]) if is_own else peer

    rules = namespace.get("networkpolicy", "umbel")["spec"]["ingress"]
    assert {r["ports"][0]["port"]: list(map(named, r.get("from", []))) for r in rules} == {
        9091: [["umbel-superexec"], HOSPITAL],
        9092: [HOSPITAL],
        9093: [],
        9094: [["umbel"]],
        9095: [PROMETHEUS],
    }
    rules = namespace.get("authorizationpolicy", "umbel")["spec"]["rules"]
    assert {rule["to"][0]["operation"]["ports"][0]: rule.get("from") for rule in rules} == {
        "9091": [{"source": {"namespaces": [namespace.name]}}],
        "9092": [{"source": {"namespaces": ["hospital"]}}],
        "9093": None,
        "9095": None,
    }
    assert namespace.get("service", "umbel-metrics")["spec"]["ports"][0]["port"] == 9095


def test_only_the_server_gets_the_role_and_then_needs_no_keys(namespace):
    role = {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/umbel"}
    s3 = STORES["s3"] | {"secretName": "", "instanceCredentials": True, "virtualHosted": True}
    values = SINGLE | {"s3": s3, "nodes": NODES}
    namespace.install(values | {"serviceAccount": {"annotations": role}}).expect(0)
    server = namespace.get("deployment", "umbel")["spec"]["template"]["spec"]
    account = namespace.get("serviceaccount", server["serviceAccountName"])
    assert role.items() <= account["metadata"]["annotations"].items()
    for owner in ("deployment/umbel-superexec", "statefulset/umbel-nodes"):
        assert "serviceAccountName" not in namespace.get(owner)["spec"]["template"]["spec"]

    (container,) = server["containers"]
    assert [word for word in container["args"] if word.startswith("--s3")] == [
        "--s3-endpoint=http://garage:3900",
        "--s3-virtual-hosted",
        "--s3-instance-credentials",
    ]
    assert "env" not in container
    assert "s3" not in [volume["name"] for volume in server["volumes"]]

    namespace.install(values | {"serviceAccount": {"name": "ours"}}).expect(0)
    server = namespace.get("deployment", "umbel")["spec"]["template"]["spec"]
    assert (server["serviceAccountName"], namespace.all("serviceaccounts")) == ("ours", [])


def test_the_pods_that_run_apps_take_variables_volumes_and_a_place(namespace):
    own = {
        "serviceAccountName": "apps",
        "nodeSelector": {"gpu": "h100"},
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
    }
    variable = {"name": "HF_HOME", "value": "/data"}
    volume = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
    mount = {"name": "data", "mountPath": "/data"}
    values = own | {"extraEnv": [variable], "extraVolumes": [volume], "extraVolumeMounts": [mount]}
    values |= {"podAnnotations": {"a": "b"}}
    namespace.install(SINGLE | {"superexec": values, "nodes": NODES | values}).expect(0)
    namespace.apply_strictly(namespace.helm("get", "manifest", "umbel").stdout).expect(0)
    for owner in ("deployment/umbel-superexec", "statefulset/umbel-nodes"):
        pod = namespace.get(owner)["spec"]["template"]
        (container,) = pod["spec"]["containers"]
        assert own.items() <= pod["spec"].items()
        assert pod["metadata"]["annotations"] == {"a": "b"}
        assert volume in pod["spec"]["volumes"]
        assert variable in container["env"]
        assert mount in container["volumeMounts"]


def test_node_pods_are_admitted_as_restricted_and_may_reach_the_server(namespace):
    namespace.install(EVERYTHING | {"nodes": NODES}).expect(0)
    namespace.apply_strictly(namespace.helm("get", "manifest", "umbel").stdout).expect(0)
    pod = namespace.get("statefulset", "umbel-nodes")["spec"]["template"]
    rules = namespace.get("networkpolicy", "umbel")["spec"]["ingress"]
    assert rules[1]["from"] == [
        HOSPITAL,
        {"podSelector": {"matchLabels": pod["metadata"]["labels"]}},
    ]

    pod["spec"]["volumes"].append({"name": "state", "emptyDir": {}})
    manifest = pod | {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "nodes"}}
    namespace.create(manifest, "--dry-run=server").expect(0)


def test_an_upgrade_keeps_credentials_and_serverapps_and_uninstalling_keeps_the_volume(namespace):
    def kept():
        superexec = namespace.get("deployment", "umbel-superexec")["spec"]["template"]
        return namespace.secret("umbel-credentials"), superexec

    values = SINGLE | {"superexec": {"executorImage": "example.org/umbel-superlink:1"}}
    namespace.install(values).expect(0)
    before = kept()
    namespace.install(values | {"image": {"repository": "umbel", "tag": "next"}}).expect(0)
    assert kept() == before

    namespace.helm("uninstall", "umbel").expect(0)
    assert "deletionTimestamp" not in namespace.get("pvc", "umbel")["metadata"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"image": {}}, "image.repository"),
        ({"tls": {}}, "tls.secretName"),
        ({"replicas": 2}, "database.url and s3.url"),
        ({"s3": {"url": "s3://umbel"}}, "s3.endpoint"),
        ({"s3": STORES["s3"] | {"instanceCredentials": True}}, "either s3.secretName or"),
        ({"serviceAccount": {"name": "a", "annotations": {"b": "c"}}}, "annotate that account"),
        ({"nodes": {"pods": 2, "virtual": 1}}, "nodes.virtual"),
        ({"nodes": {"pods": 2, "virtual": 9}}, "nodes.secretName"),
        ({"networkPolicy": {"node": []}}, "'node'"),
    ],
)
def test_values_that_cannot_work_are_named(namespace, change, named):
    assert named in namespace.install(SINGLE | change).expect(1).stderr


def test_the_chart_is_of_this_version(sandbox):
    version = sandbox.run("version", [UMBEL, "--version"]).stdout.split()[1]
    assert f"appVersion: {version}\n" in (CHART / "Chart.yaml").read_text()


class Pods:
    """The chart's pods as containers. Docker's names stand in for its Services."""

    def __init__(
        self, sandbox, engine, images, namespace, release, network, values, runner="stock"
    ):
        self._sandbox = sandbox
        sandbox.run("init", [UMBEL, "init", "--host=umbel"]).expect(0)
        tls = sandbox.path / ".umbel/tls"
        namespace.add_secret("tls", {"tls.crt": tls / "server.pem", "tls.key": tls / "server.key"})
        image = dict(zip(("repository", "tag"), images.minimal().split(":"), strict=True))
        superexec = {"image": images.flower(release), "legacy": not release.speaks_http}
        if runner != "stock":
            superexec = {"executorImage": images.superlink(release)}
        namespace.install(SINGLE | values | {"image": image, "superexec": superexec}).expect(0)

        self.ca, self.token = tls / "ca.pem", sandbox.path / "admin.token"
        self.token.write_text(namespace.secret("umbel-credentials")["admin.token"])
        spec = namespace.get("deployment", "umbel")["spec"]
        names = ["--network-alias=umbel", "--network-alias=umbel-runtime"]
        self.servers = [
            run_pod(sandbox, engine, namespace, "umbel", network, *names)
            for _ in range(spec["replicas"])
        ]
        for server in self.servers:
            self._wait_for_probes(spec["template"]["spec"]["containers"][0], server, network)

    def certify(self, address):
        """Renew the certificate in the pods' volumes, for one more name."""
        self._sandbox.run("init", [UMBEL, "init", "--host", "umbel", address]).expect(0)
        for volume in self._sandbox.path.glob("pods/*/tls"):
            for name, source in {"tls.crt": "server.pem", "tls.key": "server.key"}.items():
                (volume / name).write_text(self.ca.with_name(source).read_text())

    @staticmethod
    def _wait_for_probes(spec, server, network):
        ports = {port["name"]: port["containerPort"] for port in spec["ports"]}

        def passes(probe):
            url = f"http://{server.address_on(network)}:{ports[probe['port']]}{probe['path']}"
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(url, trust_env=False).is_success

        probes = [spec[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
        wait_until(lambda: all(map(passes, probes)), "the probes to pass")


@pytest.mark.docker
def test_the_servers_pod_starts_and_passes_its_probes(sandbox, engine, images, namespace):
    pods = Pods(sandbox, engine, images, namespace, HTTP_RELEASE, engine.network(), {})
    (server,) = pods.servers
    assert server.exec("umbel", "health") == "healthy"


@pytest.mark.docker
@pytest.mark.slow
def test_the_pods_of_two_replicas_train_while_one_is_deleted(
    sandbox, engine, images, namespace, release, runner
):
    stores = replicated_project(engine, images).up("postgres", "bucket")
    stores["postgres"].wait_for_health()
    assert stores["bucket"].wait() == 0
    secrets, network = stores.dir / "secrets", f"{stores.name}_inner"
    (key_id := sandbox.path / "key-id").write_text("GK000000000000000000000001")
    namespace.add_secret("s3", {"access-key-id": key_id, "secret-access-key": secrets / "s3.key"})
    namespace.add_secret("postgres", {"password": secrets / "postgres.password"})

    pods = Pods(
        sandbox, engine, images, namespace, release, network, STORES | {"replicas": 2}, runner
    )
    run_pod(sandbox, engine, namespace, "umbel-superexec", network)
    first, second = pods.servers
    address = second.address_on(network)
    pods.certify(address)
    umbel = RemoteUmbel(sandbox, release, f"{address}:9093", pods.ca, pods.token)
    wait_until(lambda: umbel.call("health").status == 0, "the renewed certificate")
    flower = images.flower(release)

    @contextlib.contextmanager
    def deleted():
        docker("stop", "--time=30", first.id)
        assert first.wait() == 0
        yield

    Training(sandbox, engine, flower, umbel, network, "umbel:9092", pods.ca).through(deleted())


@pytest.mark.docker
@pytest.mark.slow
def test_node_pods_share_the_partitions(sandbox, engine, images, namespace):
    network, release = engine.network(), HTTP_RELEASE
    pods = Pods(sandbox, engine, images, namespace, release, network, {"nodes": NODES}, "fresh")
    address = pods.servers[0].address_on(network)
    pods.certify(address)
    umbel = RemoteUmbel(sandbox, release, f"{address}:9093", pods.ca, pods.token)
    wait_until(lambda: umbel.call("health").status == 0, "the renewed certificate")
    created = umbel.call("token", "create", "pods", "--join", "--label", "virtual-nodes=3")
    (token := sandbox.path / "join.token").write_text(created.expect(0).stdout)
    namespace.add_secret("nodes", {"ca.crt": pods.ca, "join.token": token})
    run_pod(sandbox, engine, namespace, "umbel-superexec", network)
    for index in range(2):
        run_pod(sandbox, engine, namespace, "umbel-nodes", network, index=index)

    client = """
        @client.query()
        def query(message, context):
            return answer(message, **context.node_config)
    """
    server = """
        @server.main()
        def main(grid, context):
            report(answers=ask(grid))
    """
    run = umbel.call("run", write_app(sandbox, client, server), "--min-nodes=5", "--wait")
    assert report_in(run.expect(0).stdout)["answers"] == [
        {"partition-id": partition, "num-partitions": 5} for partition in range(5)
    ]
