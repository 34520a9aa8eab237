"""Containers and Compose projects that end with their test."""

import json
import os
import shutil
import subprocess
import uuid

from harness import PATIENCE, ROOT, wait_until

CONFINED = ("--read-only", "--tmpfs=/tmp", "--cap-drop=ALL", "--security-opt=no-new-privileges")


def check(*command, timeout=PATIENCE, **options):
    """Return the output of a command that must succeed."""
    __tracebackhide__ = True
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, f"{' '.join(words)}\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def docker(*words, **options):
    return check("docker", *words, **options)


def unique_name():
    return f"umbel-test-{uuid.uuid4().hex[:12]}"


class Container:
    def __init__(self, id_):
        self.id = id_

    @property
    def details(self):
        return json.loads(docker("inspect", self.id))[0]

    @property
    def log(self):
        command = ["docker", "logs", self.id]
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)

    def exec(self, *command):
        return docker("exec", self.id, *command)

    def succeeds(self, *command):
        done = subprocess.run(["docker", "exec", self.id, *command], capture_output=True)
        return done.returncode == 0

    def wait(self):
        """Return the exit status."""
        return int(docker("wait", self.id))

    def wait_for_log(self, text, times=1):
        wait_until(lambda: self.log.count(text) >= times, f"{text!r} in a container's log")

    def wait_for_health(self, wanted="healthy"):
        """As the image's own check tells Docker."""

        def reached():
            state = self.details["State"]
            assert state["Running"], self.log
            return state["Health"]["Status"] == wanted

        wait_until(reached, f"a container to be {wanted}")

    def published(self, port):
        return docker("port", self.id, port)

    def address_on(self, network):
        return self.details["NetworkSettings"]["Networks"][network]["IPAddress"]

    def print_log(self):
        """pytest shows it if the test has failed."""
        print("---", self.details["Name"], *self.log.splitlines()[-60:], sep="\n")


class Engine:
    """Whatever is started through it is removed by `close`."""

    def __init__(self, sandbox):
        self._sandbox = sandbox
        self._containers = []
        self._networks = []
        self._projects = []

    def run(self, image, *command, options=(), network="none"):
        created = docker("create", f"--network={network}", *CONFINED, *options, image, *command)
        self._containers.append(Container(created))
        docker("start", created)
        return self._containers[-1]

    def network(self):
        """The host reaches its containers, and they reach nothing beyond."""
        self._networks.append(unique_name())
        docker("network", "create", "--internal", self._networks[-1])
        return self._networks[-1]

    def project(self, name, **variables):
        self._projects.append(Project(self._sandbox, name, variables))
        return self._projects[-1]

    def close(self):
        for container in reversed(self._containers):
            container.print_log()
            docker("rm", "--force", "--volumes", container.id)
        for project in reversed(self._projects):
            project.close()
        for network in self._networks:
            docker("network", "rm", network)


class Project:
    """A copy of a folder of deploy/compose, whose ports are published on free ones of loopback."""

    def __init__(self, sandbox, name, variables):
        self.name = unique_name()
        copy = sandbox.path / self.name
        shutil.copytree(ROOT / "deploy", copy, ignore=shutil.ignore_patterns("secrets", ".env"))
        self.dir = copy / "compose" / name
        self.network = f"{self.name}_default"
        ports = ("UMBEL_PORT", "FLEET_PORT", "CONTROL_PORT")
        self._env = os.environ | variables
        self._env |= {port: f"127.0.0.1:{sandbox.reserve_port()}" for port in ports}

    def run(self, *command):
        return check(*command, cwd=self.dir, env=self._env)

    def compose(self, *words):
        return self.run("docker-compose", "--project-name", self.name, *words)

    def up(self, *services):
        self.compose("up", "--detach", *services)
        return self

    def __getitem__(self, service):
        (container,) = self._containers(f"--filter=label=com.docker.compose.service={service}")
        return container

    def close(self):
        for container in self._containers():
            container.print_log()
        self.compose("down", "--volumes", "--timeout", "0")

    def _containers(self, *filters):
        own = f"--filter=label=com.docker.compose.project={self.name}"
        return [Container(id_) for id_ in docker("ps", "--all", "--quiet", own, *filters).split()]
