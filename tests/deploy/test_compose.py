"""The files of deploy/compose, with stock Flower in containers beside them."""

import json
import shutil

import pytest

from deploy.faults import cut_off, restarted
from deploy.federation import AS_FLOWER, HTTP_RELEASE, RemoteUmbel, Training
from deploy.replicated import Replicated
from harness import RELEASES, SCRIPTED, SEEDED, Flwr, model_digest, report_in, write_app
from harness.apps import run_config_flags
from harness.wire import Wire, WireNode
from seeded.model import expected_digest
from sites import hospital

pytestmark = [pytest.mark.docker, pytest.mark.xdist_group("deploy")]


@pytest.mark.slow
def test_replicas_train_through_restarts_cut_networks_and_a_lost_owner(sandbox, engine, images):
    site = Replicated(sandbox, engine, images)
    network, flower = site.project.network, images.flower(HTTP_RELEASE)
    training = Training(sandbox, engine, flower, site.umbel, network, "umbel:8000", site.ca)
    training.through(
        restarted(*site.replicas),
        cut_off(training.nodes[1], network),
        site.owner_cut_off(),
        site.owner_lost(),
    )
    assert sorted(replica.details["State"]["Running"] for replica in site.replicas) == [False, True]


@pytest.mark.slow
def test_the_drop_in_serves_both_published_ports_and_keeps_its_state(sandbox, engine, images):
    project = engine.project("drop-in", UMBEL_IMAGE=images.superlink(HTTP_RELEASE)).up()
    fleet, control = (project["superlink"].published(port) for port in (9092, 9093))
    project["superlink"].wait_for_health()
    for release in RELEASES:
        WireNode(Wire(sandbox, release, fleet)).join()
    log = Flwr(sandbox, HTTP_RELEASE, control).run(SCRIPTED, "--stream").expect(0).stdout
    assert "the script has ended" in log

    umbel = RemoteUmbel(sandbox, None, control)
    (run,) = umbel.runs()
    umbel.wait(run)
    project.compose("down")
    project.up()["superlink"].wait_for_log("serving")
    assert umbel.runs()[run]["status"] == "completed"
    assert len(umbel.nodes("--all")) == len(RELEASES)


@pytest.mark.slow
def test_the_drop_in_trains_with_a_superexec_through_restarts_and_a_cut_network(
    sandbox, engine, images, release
):
    project = engine.project("drop-in", UMBEL_IMAGE=images.superlink(release))
    override = "services: {superlink: {command: [--insecure, --isolation, process]}}"
    (project.dir / "compose.override.yaml").write_text(override)
    server, flower = project.up()["superlink"], images.flower(release)
    server.wait_for_health()
    flags = ["--runtime-api-address=superlink:9091"]
    if not release.speaks_http:
        flags = ["--appio-api-address=superlink:9091", "--plugin-type=serverapp"]
    command = ["flower-superexec", "--insecure", *flags]
    engine.run(flower, *command, options=AS_FLOWER, network=project.network)

    umbel = RemoteUmbel(sandbox, release, server.published(9093))
    training = Training(sandbox, engine, flower, umbel, project.network, "superlink:9092")
    training.through(restarted(server), cut_off(server, project.network))


@pytest.mark.slow
def test_the_small_file_trains_with_tls_accounts_and_node_keys(sandbox, engine, images):
    project = engine.project("small", UMBEL_IMAGE=images.superlink(HTTP_RELEASE)).up()
    server, ca, token = project["umbel"], sandbox.path / "ca.pem", sandbox.path / "admin.token"
    server.wait_for_health()
    ca.write_text(server.exec("cat", "/var/lib/umbel/tls/ca.pem"))
    token.write_text(server.exec("cat", "/var/lib/umbel/admin.token"))
    umbel = RemoteUmbel(sandbox, HTTP_RELEASE, server.published(8000), ca, token)
    flower = images.flower(HTTP_RELEASE)
    run = Training(sandbox, engine, flower, umbel, project.network, "umbel:8000", ca).through()

    project.compose("rm", "--stop", "--force")
    project.up()["umbel"].wait_for_health()
    assert umbel.runs()[run]["status"] == "completed"


@pytest.mark.slow
def test_the_node_file_joins_with_a_token_and_keeps_its_key(sandbox, engine, images):
    image = images.superlink(HTTP_RELEASE)
    project = engine.project("small", UMBEL_IMAGE=image).up()
    server, ca, token = project["umbel"], sandbox.path / "ca.pem", sandbox.path / "admin.token"
    server.wait_for_health()
    ca.write_text(server.exec("cat", "/var/lib/umbel/tls/ca.pem"))
    token.write_text(server.exec("cat", "/var/lib/umbel/admin.token"))
    umbel = RemoteUmbel(sandbox, HTTP_RELEASE, server.published(8000), ca, token)

    sites = []
    for partition in range(2):
        settings = {"NODE_NAME": f"site-{partition}", "NODE_CONFIG": f"partition-id={partition}"}
        site = engine.project("node", UMBEL_IMAGE=image, UMBEL_SERVER="umbel:8000", **settings)
        shutil.copy(ca, site.dir)
        join = umbel.call("token", "create", f"site-{partition}", "--join").expect(0).stdout
        (site.dir / "join.token").write_text(join)
        joined = f"networks: {{default: {{external: true, name: {project.network}}}}}"
        (site.dir / "compose.override.yaml").write_text(joined)
        sites.append(site.up())
    nodes = umbel.wait_for_ready_nodes(2)
    sites[0].compose("down")
    sites[0].up()
    assert umbel.wait_for_ready_nodes(2) == nodes

    umbel.wait(run := umbel.submit(SEEDED))
    assert model_digest(umbel.logs(run)) == expected_digest()

    own = "/var/lib/umbel/nodes/site-0"
    attempts = {
        "key": f"open('{own}.key').read()",
        "token": "open('/run/secrets/join.token').read()",
        "audit": f"open('{own}.audit.jsonl', 'a').write('x')",
        "home": "(Path.home() / 'note').write_text('x')",
        "work": "Path('note').write_text('x')",
    }
    app = write_app(sandbox, hospital.CLIENT, hospital.SERVER, config={"attempts": "{}"})
    flags = run_config_flags({"attempts": json.dumps(attempts)})
    umbel.wait(run := umbel.json("run", app, "--nodes", "site-0", *flags)["id"])
    assert hospital.worked(report_in(umbel.logs(run))) == ["home", "work"]
    assert "umbel/written" in sites[0]["node"].exec("umbel", "site", "audit")
