"""deploy/compose/replicated, and the faults of its replicas."""

import contextlib

import httpx

from deploy.docker import docker
from deploy.faults import cut_off
from deploy.federation import HTTP_RELEASE, RemoteUmbel
from harness import wait_until


def replicated_project(engine, images):
    project = engine.project(
        "replicated",
        UMBEL_IMAGE=images.minimal(),
        EXECUTOR_IMAGE=images.superlink(HTTP_RELEASE),
        HAPROXY_IMAGE=images.haproxy(),
        POSTGRES_IMAGE=images.postgres(),
        GARAGE_IMAGE=images.garage(),
    )
    project.run("./make-secrets")
    return project


class Replicated:
    def __init__(self, sandbox, engine, images):
        self.project = project = replicated_project(engine, images).up()
        self.inner = f"{project.name}_inner"
        self.replicas = [project["umbel-1"], project["umbel-2"]]
        self.ca, token = project.dir / "secrets/tls/ca.pem", project.dir / "secrets/admin.token"
        address = project["haproxy"].published(8000)
        self.umbel = RemoteUmbel(sandbox, HTTP_RELEASE, address, self.ca, token)
        wait_until(lambda: self.umbel.call("health").status == 0, "a replica behind HAProxy")

    def owner(self, among):
        def owns(replica):
            with contextlib.suppress(httpx.TransportError):
                url = f"http://{replica.address_on(self.inner)}:8000/health/owner"
                return httpx.get(url, trust_env=False).is_success

        return wait_until(lambda: next(filter(owns, among), None), "a replica to own the state")

    @contextlib.contextmanager
    def owner_cut_off(self):
        owner = self.owner(self.replicas)
        with cut_off(owner, self.inner):
            yield
            self.owner(set(self.replicas) - {owner})

    @contextlib.contextmanager
    def owner_lost(self):
        for replica in self.replicas:
            wait_until(lambda r=replica: r.succeeds("umbel", "health"), "both replicas")
        docker("kill", self.owner(self.replicas).id)
        yield
