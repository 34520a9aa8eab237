"""Has this release interrupt runs, whose checkpoints every later release must go on from."""

import tarfile
import tempfile
from pathlib import Path

from harness import Cluster, Release, Sandbox
from resuming.written import app, killed
from storage.props import FIXTURES, query

# A checkpoint is read only by the flwr and the Python that wrote it.
RELEASE = Release("1.22.0+py3.11")
PARTS = {
    "server": "import collections, functools, itertools, logging, threading\nCALLS = [0]",
    "train": """
        own = context.state.setdefault("own", MetricRecord({"count": 0}))
        own["count"] += 1
        weights += own["count"] * np.random.default_rng([number, place]).random()
    """,
    "before": """
        random.seed(0); np.random.seed(0)
        strategy, seen = FedAdam(fraction_evaluate=0), collections.defaultdict(list)
        own, count, lock = np.random.default_rng(1), itertools.count(), threading.Lock()
        log = open(Path(os.environ["UMBEL_RUN_DIR"], "log.txt"), "w")
    """,
    "during": """
        with lock:
            CALLS[0] += 1; seen[number % 2].append(own.random() + np.random.rand() + next(count))
        print(number, CALLS, dict(seen), weights, file=log, flush=True)
    """,
}


def main():
    with tempfile.TemporaryDirectory() as folder, Sandbox(Path(folder)) as sandbox:
        cluster = Cluster(sandbox, RELEASE.installed(), nodes=0)
        whole = app(sandbox, **{**PARTS, "before": f"{PARTS['before']}\n        is_first = False"})
        cluster.umbel.wait(cluster.umbel.json("run", whole, "--simulate", 2)["id"])
        killed(cluster, "--simulate", 2, **PARTS)
        cluster.server.stop()
        ((number,),) = query(cluster.server.dir, [], "PRAGMA user_version")
        with tarfile.open(FIXTURES / f"format-{number}/interrupted.tar.xz", "w:xz") as archive:
            for name in ("umbel.db", "umbel.blobs", "umbel.checkpoints", "outputs", "blob-store"):
                if (path := cluster.server.dir / name).exists():
                    archive.add(path, name)


if __name__ == "__main__":
    main()
