"""Stock SuperNodes in containers, and the `umbel` command on the host."""

from harness import RELEASES, SEEDED, UMBEL, Exit, Gate, Umbel, model_digest, wait_until
from security.credentials import KeyFiles
from seeded.model import expected_digest

_, HTTP_RELEASE = RELEASES
AS_FLOWER = ("--user=49999", "--env=HOME=/tmp")
# Large enough for blobs.
SIZE = 100_000


class RemoteUmbel(Umbel):
    """Without a `ca` it uses no TLS."""

    def __init__(self, sandbox, release, address, ca=None, token=None):
        super().__init__(sandbox, None, release)
        self.release = release
        self._flags = [
            "--server",
            address,
            *(["--root-certificates", ca] if ca else ["--insecure"]),
        ]
        self._flags += ["--token-file", token] if token else []

    def _command(self, words):
        return [UMBEL, *words, *self._flags]


class Training:
    """Two nodes on `network`, and a run that a test can hold in the middle of each round.

    With a `ca`, the nodes use TLS and registered keys.
    """

    def __init__(self, sandbox, engine, image, umbel, network, address, ca=None):
        self._umbel = umbel
        self._gate = Gate(sandbox)
        self._gate.path.chmod(0o777)
        self.nodes = []
        for partition in range(2):
            options = [*AS_FLOWER, f"--volume={self._gate.path}:/gate"]
            command = ["flower-supernode", "--superlink", address]
            command += ["--node-config", f"partition-id={partition} num-partitions=2"]
            if ca:
                key = KeyFiles(sandbox, f"node-{partition}")
                umbel.call("nodes", "add", key.public).expect(0)
                options += [f"--volume={ca}:/ca.pem:ro", f"--volume={key.private}:/key:ro"]
                command += ["--root-certificates=/ca.pem", "--auth-supernode-private-key=/key"]
                if not umbel.release.speaks_http:
                    options += [f"--volume={key.public}:/key.pub:ro"]
                    command += ["--auth-supernode-public-key=/key.pub"]
            else:
                command += ["--insecure"]
            self.nodes.append(engine.run(image, *command, options=options, network=network))
        self._node_ids = umbel.wait_for_ready_nodes(2)

    def through(self, *faults):
        """Train with one round for each fault, and check that none has left a trace.

        A fault is a context manager. It begins when one node has replied and the other still
        trains, and ends once that one is sending its reply.
        """
        umbel, gate, rounds = self._umbel, self._gate, max(len(faults), 1)
        for number in range(1, len(faults) + 1):
            gate.hold(number, 1)
        run = umbel.submit(SEEDED, rounds=rounds, size=SIZE, gate="/gate")
        for number, fault in enumerate(faults, start=1):
            gate.wait_for(number, 1)
            self.nodes[0].wait_for_log("Sent successfully", times=number)
            with fault:
                gate.release(number, 1)
                self.nodes[1].wait_for_log("Sending", times=number)

        # A call may still go to the replica that has just died, and commands do not retry.
        wait_until(lambda: umbel.call("wait", run).status != Exit.UNREACHABLE, "the run's end")
        assert umbel.wait(run)["short"] is None
        assert model_digest(umbel.logs(run)) == expected_digest(rounds=rounds, size=SIZE)
        assert sorted(umbel.nodes("--all")) == sorted(self._node_ids)
        listed = umbel.json("why", run)["rounds"]
        outcomes = [[node["outcome"] for node in each["participants"]] for each in listed]
        assert outcomes == [["replied", "replied"]] * rounds
        return run
