"""Flower's simulation settings, and simulations in its own engine."""

import tomllib

import pytest

from campaigns.lab import Lab
from harness import (
    RELEASES,
    SEEDED,
    UMBEL,
    Exit,
    Flwr,
    Server,
    Umbel,
    model_digest,
)
from harness.ray_cluster import start_ray
from harness.wire import Refused, Wire, WireControl
from seeded.model import expected_digest, possible_digests

NEW = RELEASES[-1]
SLOW_REGISTRATION = """
import sys, time
if any(word.endswith("flwr-simulation") for word in sys.orig_argv[:5]):
    from flwr.server.superlink.fleet.vce import vce_api
    register = vce_api._register_nodes
    def slowly(**arguments):
        print("registering slowly", flush=True)
        time.sleep(2)
        return register(**arguments)
    vce_api._register_nodes = slowly
"""
PRINT_CLUSTER = """
import sys
if any(word.endswith("flwr-simulation") for word in sys.orig_argv[:5]):
    import ray
    init = ray.init
    ray.init = lambda **options: print(init(**options)["gcs_address"], "is the cluster")
"""


def test_a_run_takes_its_settings_from_itself_then_its_federation(sandbox):
    server = Server(sandbox, None, "--simulation", "--isolation", "process").start()
    control = WireControl(Wire(sandbox, NEW, server.address))
    config = {"num_supernodes": 7, "client_resources_num_cpus": 1}
    control.call("ConfigureSimulationFederation", config=config)
    with pytest.raises(Refused, match="`num-supernodes` must be 1 or more"):
        control.call("ConfigureSimulationFederation", config={"num_supernodes": 0})
    server.kill()
    server.start()

    wire = Wire(sandbox, NEW, server.address)
    run = WireControl(wire).start_run(override_federation_config={"num_supernodes": 5})
    stored = tomllib.loads(Umbel(sandbox, server.dir).runs()[str(run)]["simulation"])
    assert (stored["num-supernodes"], stored["client-resources-num-cpus"]) == (5, 1)
    token = wire.call("Runtime/AcquireTask", supported_task_types=["flwr-simulation"]).token
    given = wire.call("Runtime/PullTaskInput", {"flwr-task-token": token}).federation_config
    assert (given.num_supernodes, given.client_resources_num_cpus, given.backend) == (5, 1, "ray")


@pytest.mark.slow
def test_without_ray_the_run_fails_and_says_so(sandbox):
    umbel = Umbel(sandbox, Server(sandbox, NEW, "--simulation", "--engine=ray").start().dir, NEW)
    run = umbel.submit(SEEDED)
    umbel.wait(run, Exit.FAILED)
    assert "flwr[simulation]" in umbel.logs(run)


@pytest.mark.slow
@pytest.mark.parametrize("with_ray", ["1.28.0", "1.32.1", "1.42.0"], indirect=True)
def test_simulation_config_sets_the_number_of_nodes(sandbox, with_ray):
    server = Server(sandbox, with_ray, "--simulation", "--engine=ray").start()
    flwr = Flwr(sandbox, with_ray, server.address)
    flwr.ask("federation", "simulation-config", "--num-supernodes=3", "@none/default").expect(0)
    output = flwr.run(SEEDED, "--stream", nodes=3).expect(0).output
    assert model_digest(output) in possible_digests(3)


def test_flwr_starts_umbel_as_its_local_server(sandbox):
    (sandbox.dir("bin") / "flower-superlink").symlink_to(UMBEL)
    home = sandbox.flwr_home("flwr")
    (home / "config.toml").write_text('[superlink.here]\naddress = ":local:"\n')
    env = {
        "PATH": f"{sandbox.dir('bin')}:{NEW.bin}:/usr/bin:/bin",
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(sandbox.reserve_port()),
        "FLWR_LOCAL_CONTROL_API_PORT": str(sandbox.reserve_port()),
    }
    process = sandbox.run("flwr", ["flwr", "run", SEEDED, "here", "--stream"], env=env)
    assert model_digest(process.expect(0).output) == expected_digest()
    (state,) = home.glob("umbel/*")
    (run,) = Umbel(sandbox, state).runs()
    Umbel(sandbox, state).wait(run)


@pytest.mark.slow
def test_umbel_run_simulates(sandbox, with_ray):
    umbel = Umbel(sandbox, Server(sandbox, with_ray).start().dir, with_ray)
    process = umbel.call("run", SEEDED, "--simulate", 2, "--engine=ray", "--wait")
    assert model_digest(process.expect(0).stdout) == expected_digest()


@pytest.mark.slow
def test_a_campaign_simulates(sandbox, with_ray):
    lab = Lab(sandbox, with_ray)
    lab.write("[sweep]\nseed = [1, 2]\n[simulation]\nclient-resources-num-cpus = 1")
    # Slows the engine down, which otherwise only sometimes loses its race with the ServerApp.
    (sandbox.dir("slow") / "sitecustomize.py").write_text(SLOW_REGISTRATION)
    env = {"PYTHONPATH": str(sandbox.dir("slow"))}
    driver = lab.start("campaign", "run", "mia.toml", "--local", 3, "--engine=ray", env=env)
    driver.wait(600)
    driver.expect(0)
    assert lab.ledger() == [1, 2]
    log = lab.campaign("logs", 2).expect(0).stdout
    assert log.index("registering slowly") < log.index("seed 2 had 3 replies")


@pytest.mark.slow
def test_rays_engine_joins_a_cluster_that_is_running(sandbox, with_ray):
    cluster = start_ray(sandbox, with_ray, cpus=2)
    command = [UMBEL, "run", SEEDED, "--simulate=2", "--engine=ray", "--node-cpus=1"]
    probe = sandbox.dir("probe")
    (probe / "sitecustomize.py").write_text(PRINT_CLUSTER)
    env = cluster | {"PYTHONPATH": str(probe)}
    log = sandbox.run("umbel", command, release=with_ray, env=env).expect(0).stdout
    assert model_digest(log) == expected_digest()
    assert ":6379 is the cluster" in log
