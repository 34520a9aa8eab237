"""Flower's own programs work in a run's mirror, or the run says why they do not."""

import pytest

from harness import UMBEL, Exit
from harness.ray_cluster import start_ray
from results.test_fingerprints import OLD, Project

APPEND = "open('log', 'a').write('+'); return open('log').read()"
# Becomes its other arguments, with no right to execute what is in the first.
NOEXEC = 'mount --bind "$0" "$0" && mount -o remount,bind,noexec "$0" && exec "$@"'
# Like a release in which that function has moved. flwr's programs have it by then.
WITHOUT_PROJECT_DIR = """
import sys
if any(word.endswith(".stock") for word in sys.orig_argv):
    import flwr.common.config, flwr.server.serverapp.app, flwr.client.clientapp.utils
    import flwr.supernode.cli.flwr_clientapp
    class Moved(type(sys)):
        get_project_dir = property()
    flwr.common.config.__class__ = Moved
"""
WITHOUT_BACKEND = """
import importlib, sys
if any(word.endswith(".stock") for word in sys.orig_argv):
    usual = importlib.import_module
    def import_module(name, package=None):
        return usual(name.replace("raybackend", "moved"), package)
    importlib.import_module = import_module
"""
# Like a host on which the library's path leads nowhere.
WITHOUT_LIBRARY = """
import sys
if any(word.endswith(".stock") for word in sys.orig_argv):
    import ray
    usual = ray.init
    def init(runtime_env, **options):
        runtime_env["env_vars"]["LD_PRELOAD"] = "/missing.so"
        return usual(runtime_env=runtime_env, **options)
    ray.init = init
"""


def appending(sandbox, **options):
    lab = Project(sandbox, client=APPEND, **options)
    lab.put("log", "old")
    return lab


def assert_wrote_to_mirror(lab, number=1):
    assert (lab.found(number), (lab.path / "log").read_text()) == ("0 old+ old++", "old")


@pytest.mark.full
@pytest.mark.root
def test_a_stock_node_needs_no_right_to_execute_in_the_state_directory(sandbox):
    lab = appending(sandbox)
    lab.state.mkdir()
    command = ["unshare", "--mount", "sh", "-c", NOEXEC, lab.state, UMBEL, "campaign", "run"]
    command += ["mia.toml", "--local=1", "--runner=stock"]
    sandbox.start("umbel", command, release=OLD, cwd=lab.path).expect(0)
    assert_wrote_to_mirror(lab)


@pytest.mark.full
def test_a_run_says_so_if_flwr_cannot_be_made_to_load_its_own_copy(sandbox):
    lab = appending(sandbox)
    lab.put(lab.library / "sitecustomize.py", WITHOUT_PROJECT_DIR)
    lab.begin("1", "--runner=stock").expect(0)
    assert_wrote_to_mirror(lab)
    details = lab.results()[0]["details"]
    assert "it ran the copy of the app that all runs share: AttributeError" in details
    assert "a ClientApp ran the copy of the app that all runs share" in details


def simulating(sandbox, release):
    campaign = "[simulation]\nclient-resources-num-cpus = 1"
    return appending(sandbox, release=release, campaign=campaign)


@pytest.mark.slow
def test_a_run_says_so_if_rays_actors_cannot_be_watched(sandbox, with_ray):
    lab = simulating(sandbox, with_ray)
    lab.put(lab.library / "sitecustomize.py", WITHOUT_BACKEND)
    lab.begin("1", "--engine=ray").expect(0)
    assert "ClientApps use were not seen: ModuleNotFoundError" in lab.results()[0]["details"]
    lab.put("plot.py", "")
    assert "in plot.py. " in lab.begin("1,2", "--engine=ray").expect(Exit.USAGE).stderr


@pytest.mark.slow
def test_the_actors_of_a_running_cluster_work_in_the_mirror_or_refuse(sandbox, with_ray):
    lab = simulating(sandbox, with_ray)
    env = start_ray(sandbox, with_ray, cpus=1, cwd=lab.path)
    lab.begin("1", "--engine=ray", env=env).expect(0)
    assert_wrote_to_mirror(lab)

    lab.put(lab.library / "sitecustomize.py", WITHOUT_LIBRARY)
    lab.begin("2", "--engine=ray", env=env).expect(Exit.FAILED)
    assert "cannot preload Umbel's library" in lab.campaign("logs", 2).stdout
    assert (lab.path / "log").read_text() == "old"
