"""Whatever a callback holds comes back in place, or is refused by its name."""

import json
from textwrap import dedent, indent

import pytest

from harness import RELEASES, ROOT, Release

# Each process makes the objects anew. The first does six rounds, and the second the last three.
SCRIPT = """
import array, collections, contextvars, csv, ctypes, dataclasses, functools, gzip, heapq, io
import itertools, json, logging, os, queue, random, secrets, sys, tempfile, threading, time
import types, weakref
from pathlib import Path
import numpy as np
from umbel.runner.checkpoint.circumstances import Circumstances
from umbel.runner.checkpoint.objects.kind import UnsavableError
from umbel.runner.checkpoint.objects.kinds import Kinds
from umbel.runner.checkpoint.objects.scratch import Scratch
from umbel.runner.checkpoint.objects.snapshot import Snapshots, Surroundings
from umbel.runner.app.sources import Sources

class Box:
    pass

class Tagged(np.ndarray):
    pass

class Wrapper:
    def __init__(self, inner):
        self.inner = inner
    def __getattr__(self, name):
        return getattr(self.inner, name)

def surroundings():
    sources = Sources(Path(__file__).parent)
    (scratch := Scratch(sources)).watch()
    return Surroundings(Kinds(sources), scratch, Circumstances(2**60), [])

def train(step, around):
    path, differing = Path("state"), []
    try:
        snapshots = Snapshots({{"step": step}}, around, {{}})
        if path.exists():
            with path.open("rb") as file:
                differing = snapshots.load(file, {{}}, lambda: None).differing
        else:
            for number in range(3):
                step(number)
                snapshots.dump(state := io.BytesIO(), None, {{}})
            path.write_bytes(state.getvalue())
    except UnsavableError as error:
        return {{"refusal": str(error)}}
    return {{"rounds": [repr(step(number)) for number in range(3, 6)], "differing": differing}}

def main(around):
    box = Box()
{setup}
    def step(number):
{step}
    print(json.dumps({{**train(step, around), "after": repr([{after}])}}))

main(surroundings())
"""
FILES = {
    "later.py": """
        import numpy as np
        class Counter:
            rounds = 0
        import tempfile
        OWN, FOLDER = np.random.default_rng(1), tempfile.mkdtemp(dir='.')
        def remember(number, seen=[]):
            seen.append(number)
            return seen
    """,
    "site-packages/lab/__init__.py": """
        import beneath
        import itertools
        calls, seen, plan = 0, [], enumerate(itertools.chain([5], itertools.repeat(1)))
        waiting = set(range(9))
        def call():
            global calls
            calls += 1
            waiting.add(node := waiting.pop()); seen.append(node)
            return calls, seen, next(plan), beneath.draw()
    """,
    "site-packages/packing.py": "import zlib; PACKER = zlib.compressobj()",
    "site-packages/beneath.py": """
        import random
        import numpy as np
        class Sampler:
            def __init__(self):
                self.own = {"numbers": np.random.default_rng(0)}
        SAMPLER, LAZY = Sampler(), None
        def draw(own=random.Random(2)):
            global LAZY
            LAZY = LAZY or np.random.RandomState(3)
            return SAMPLER.own["numbers"].random(), own.random(), LAZY.rand()
    """,
}
NUMPY = {
    "unseeded": ("salt = random.random(); mask = np.random.rand(3)", "return salt, mask * number"),
    "generators": (
        "own = [np.random.default_rng(), np.random.RandomState(), random.Random()]",
        "return [it.random() for it in own], own[0].spawn(1)[0].random(), np.random.rand()",
    ),
    "containers": (
        """
        seen = [collections.deque(maxlen=2), set(), collections.Counter(), list(range(5000))]
        sums, waiting, far = array.array("d"), queue.Queue(), (*range(2000), [])
        """,
        """
        seen[0].append(number); seen[1].add(number); seen[2]["n"] += 1; seen[3][7] += 1
        sums.append(number); waiting.put(number); far[-1].append(number)
        return seen[:3], seen[3][7], sums, waiting.qsize(), far[-1]
        """,
    ),
    "slots and classes": (
        """
        @dataclasses.dataclass(slots=True)
        class Count:
            total: int = 0
        count, Box.calls, Box.fresh = Count(), 0, 1
        """,
        """
        count.total += 2; Box.calls += 1
        if not number:
            del Box.fresh
        return count.total, Box.calls, hasattr(Box, "fresh")
        """,
    ),
    "iterators": (
        """
        a, b, c = iter([*range(9)]), itertools.count(0.1, 0.1), itertools.count().__next__
        d, e = zip(itertools.cycle("abcd"), enumerate(range(9))), iter([1])
        f, g = itertools.cycle("ab"), []
        """,
        """
        g.append(number); box.h = vars(box).get("h") or iter(g)
        return next(a), next(b), c(), next(d), next(e, None), next(f), next(box.h)
        """,
    ),
    "handles": (
        "lock, log, sink = threading.Lock(), logging.getLogger(), open(os.devnull, 'w')",
        "with lock: box.n = getattr(box, 'n', 0) + 1; log.debug(sink)\nreturn box.n",
    ),
    "threading": (
        """
        stop, local, variable = threading.Event(), threading.local(), contextvars.ContextVar("n")
        """,
        """
        if number == 1:
            stop.set(); box.made = threading.Event(), threading.Lock(); box.made[0].set()
        local.n = getattr(local, "n", 0) + 1; variable.set(variable.get(0) + 1)
        return stop.is_set(), local.n, variable.get(), number and box.made[0].is_set()
        """,
    ),
    "views": (
        "old = np.zeros(4)",
        """
        if not number:
            box.flat = np.zeros(4); box.parts = [*np.split(box.flat, 2), old[::2]]
        box.flat += 1; old[:] += 2
        return box.parts
        """,
    ),
    "other views": (
        "raw = bytearray(8)",
        """
        if not number:
            box.row = np.zeros(2); box.wide = np.broadcast_to(box.row, (2, 2))
            box.bytes, box.tagged = np.frombuffer(raw, "u1"), np.zeros(1).view(Tagged)
            box.tagged.tag = 7
        box.row += 1; raw[0] += 1
        return box.wide.tolist(), box.bytes, box.tagged.tag
        """,
    ),
    "ids as keys": (
        "parts, seen = [np.zeros(1), Box()], collections.Counter()",
        "seen.update(map(id, parts)); return [seen[id(each)] for each in parts]",
    ),
    "attributes on what is not the app's": (
        "import builtins; log = logging.getLogger(); builtins.STEP = np.count = log.count = 0",
        """
        builtins.STEP += 1; np.count += 2; log.count += 3
        return STEP, np.count, log.count
        """,
    ),
    "wrappers and changed classes": (
        "class Grown(Box):\n    size = 2",
        """
        if not number:
            box.wrapper, box.__class__ = Wrapper([]), Grown
            box.twice = types.MethodType(lambda own: 2 * own.size, box)
        box.wrapper.append(number)
        return box.wrapper.inner, box.twice()
        """,
    ),
    "large and changing": ("big = np.zeros(3_000_000)", "big[5] += 1; return big[5]"),
    "caches": (
        """
        bounded = functools.lru_cache(3, typed=True)(lambda key, scale=1: random.random() * scale)
        endless = functools.cache(lambda *key: np.random.default_rng())
        endless()
        """,
        """
        drawn = bounded(number % 2), bounded(1.0, scale=2), endless("a", number % 2).random()
        return drawn, endless().random(), bounded(number // 3)
        """,
    ),
    "hidden holders": (
        """
        delays = collections.defaultdict(np.random.default_rng().normal)
        by_key, kept = {Box(): 1}, Box()
        view, ref = {"own": random.Random()}.values(), weakref.ref(kept)
        """,
        """
        for each in (*by_key, ref()):
            each.n = getattr(each, "n", 0) + 1
        return delays[number], [it.random() for it in view], [vars(it) for it in (*by_key, ref())]
        """,
    ),
    "functions that a round makes": (
        "made = []",
        """
        total = [number]
        made.append(lambda: total.append(1) or sum(total))
        return [each() for each in made]
        """,
    ),
    "a class that pickles less than it has": (
        """
        global Thrifty
        class Thrifty:
            def __getstate__(self):
                return {}
        """,
        "box.own = vars(box).get('own') or Thrifty(); vars(box.own)[number] = 1\n"
        "return vars(box.own)",
    ),
    "sets": (
        "chance = random.Random(1); ids = {chance.getrandbits(63) for _ in range(40)}",
        """
        box.made = vars(box).get("made") or {chance.getrandbits(9) for _ in range(300)}
        for each in (ids, box.made):
            each.difference_update(chance.sample(list(each), 9))
            each.update(chance.getrandbits(20) for _ in range(7)); each.add(f"a{number}")
        return ids.pop(), list(ids), box.made.pop(), list(box.made)
        """,
    ),
    "buffers": (
        "text, best = io.StringIO(), io.BytesIO()",
        """
        print(number, file=text)
        if number == 1:
            np.save(best, np.ones(2))
        return text.getvalue(), best.getvalue(), best.tell()
        """,
    ),
    "read positions": (
        """
        Path("rows.csv").write_bytes("".join(f"{n},é{n}\\r\\n" for n in range(9)).encode())
        Path("rows.gz").write_bytes(gzip.compress(bytes(range(9))))
        lines, raw = open("rows.csv", encoding="utf-8"), open("rows.csv", "rb")
        packed = gzip.open("rows.gz")
        rows = csv.DictReader(open("rows.csv", encoding="utf-8", newline=""))
        """,
        "return next(lines), raw.read(3), packed.read(1), next(rows), rows.line_num",
    ),
    "temporary files": (
        """
        folder, named = tempfile.TemporaryDirectory(dir="."), tempfile.NamedTemporaryFile(dir=".")
        nameless, tempfile.tempdir = tempfile.TemporaryFile("w+"), os.getcwd()
        Path(folder.name, "first").touch()
        """,
        """
        if not number:
            box.own = tempfile.TemporaryDirectory(); Path(folder.name, "first").unlink()
        for each in (folder, box.own):
            Path(each.name, f"{number}/deep").mkdir(parents=True)
        named.write(b"x"); named.flush(); nameless.write("y"); nameless.seek(0)
        names = [sorted(os.listdir(each.name)) for each in (folder, box.own)]
        return names, Path(named.name).read_bytes(), nameless.read()
        """,
    ),
    "the process": (
        "os.environ['GONE'] = '1'",
        """
        os.environ["SEEN"] = os.environ.get("SEEN", "") + "x"
        if not number:
            del os.environ["GONE"]; np.seterr(over="raise")
        return os.environ["SEEN"], "GONE" in os.environ, np.geterr()
        """,
    ),
    "a module that a round imports": (
        "",
        """
        import later
        later.Counter.rounds += 1
        Path(later.FOLDER, str(number)).touch(); names = sorted(os.listdir(later.FOLDER))
        return later.Counter.rounds, later.OWN.random(), later.remember(number), names
        """,
    ),
    "libraries": ("import lab", "return lab.call()"),
    "a library that a round imports": ("", "import lab; return lab.call()"),
    "what only a library holds": (
        """
        class Collector(logging.Handler):
            count = 0
            def emit(self, record):
                self.count += 1
        logging.getLogger("own").addHandler(Collector())
        """,
        "(log := logging.getLogger('own')).error('x'); return log.handlers[0].count",
    ),
    "texts": ("tag = secrets.token_hex(4).replace('2', 'x')", "return tag"),
    "variables of main": (
        "seed = time.time_ns(); split = {'test': np.random.default_rng(seed).permutation(9)}",
        "pass",
        "seed, split",
    ),
}
TORCH = {
    "training": (
        """
        import torch
        from torch import nn
        net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
        data = torch.utils.data.TensorDataset(torch.randn(8, 4))
        loader = torch.utils.data.DataLoader(data, 4, shuffle=True, generator=torch.Generator())
        """,
        """
        for (batch,) in loader:
            net(batch).square().sum().backward(); optimizer.step()
        return [each.tolist() for each in net.state_dict().values()]
        """,
    ),
    "views": (
        "import torch; net = torch.nn.Linear(2, 2).to(torch.bfloat16)",
        """
        if not number:
            box.weights, box.flat = net.state_dict(), torch.zeros(4); box.half = box.flat[2:]
        net.weight.data += 1; box.flat += 1
        return box.weights["weight"].tolist(), box.half.tolist()
        """,
    ),
    "memory that a round shares or parts": (
        """
        import torch
        net, other = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
        first, array = other.state_dict(), np.zeros(2)
        """,
        """
        other.weight.data = other.weight.data + 1
        if not number:
            box.flat = torch.zeros(3)
            torch.nn.utils.vector_to_parameters(box.flat, net.parameters())
            box.seen, box.over = net.weight.detach().numpy(), torch.from_numpy(array)
            box.late = torch.from_numpy(own := np.zeros(2)); box.own = own
            net.bias.register_hook(lambda gradient: gradient / 2)
        box.flat += 1; array[:] += 1; box.own += 1; net.bias.sum().backward()
        drift = (other.weight - first["weight"]).sum().round()
        return drift.item(), net.weight.tolist(), box.seen, box.over, box.late, net.bias.grad
        """,
    ),
    "settings": (
        "import torch",
        "number or torch.set_default_dtype(torch.float64); return torch.rand(1)",
    ),
    # Only torch's C layer is faked. The code that queues a seed until CUDA starts is its own.
    "CUDA's generator before CUDA has started": (
        """
        import torch
        start = lambda: setattr(torch.cuda, "default_generators", (torch.Generator(),))
        torch._C._cuda_init, torch._C._cuda_getDeviceCount = start, lambda: 1
        torch.cuda._device_count_nvml = lambda: 1
        torch.cuda._queued_calls.clear()
        torch.manual_seed(0)
        """,
        """
        torch.cuda._lazy_init()
        return torch.rand(1, generator=torch.cuda.default_generators[0]).item()
        """,
    ),
    "Lightning": (
        """
        import torch, lightning
        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__(); self.layer, self.tests = torch.nn.Linear(2, 1), 0
            def test_step(self, batch, _):
                self.tests += 1; self.layer.bias.data += 1
                self.log("loss", self.layer(batch).sum() + self.tests)
        net, loader = Net(), torch.utils.data.DataLoader(torch.randn(4, 2), 2)
        quiet = dict(logger=False, enable_progress_bar=False, accelerator="cpu")
        kept = lightning.Trainer(**quiet)
        """,
        "return [it.test(net, loader, verbose=False) for it in (lightning.Trainer(**quiet), kept)]",
    ),
}
KERAS = """
    import keras
    keras.utils.set_random_seed(1)
    x = np.random.rand(8, 2); y = np.random.rand(8, 3)
    layers = [keras.layers.Dense(3), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
"""
OTHER_LIBRARIES = {
    "Keras": (
        KERAS + "    model = keras.Sequential([keras.Input((2,)), *layers])\n"
        "    model.compile('adam', 'mse', metrics=['mae'])",
        "model.fit(x, y, shuffle=False, verbose=0); return model.evaluate(x, y, verbose=0)",
    ),
    "Keras, built and compiled in a round": (
        KERAS + "    model = keras.Sequential(layers)",
        """
        if not number:
            model.compile(keras.optimizers.Adam(0.1), "mse")
        model.fit(x, y, shuffle=False, verbose=0); return model.evaluate(x, y, verbose=0)
        """,
    ),
    "XGBoost": (
        "import xgboost; x = np.arange(40.0).reshape(20, 2); table = xgboost.DMatrix(x, x[:, 0])",
        """
        box.made = vars(box).get("made") or xgboost.DMatrix(x + number, x[:, 1])
        table.set_label(table.get_label() + 1)
        box.trees = xgboost.train({"nthread": 1}, table, 1, xgb_model=vars(box).get("trees"))
        return box.trees.eval(box.made)
        """,
    ),
    "matplotlib": (
        "import matplotlib.pyplot as plt; figure, axes = plt.subplots(); plt.figure()",
        "axes.plot([number]); plt.plot([number]); return len(axes.lines), len(plt.gca().lines)",
        "len(figure.axes[0].lines)",
    ),
}


def play(sandbox, release, setup, step, after=None):
    folder = sandbox.dir("app")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text))
    parts = {"setup": indent(dedent(setup), " " * 4), "step": indent(dedent(step), " " * 8)}
    (folder / "script.py").write_text(SCRIPT.format(**parts, after=after))
    command = [release.bin / "python", folder / "script.py"]
    env = {"PYTHONPATH": f"{ROOT / 'python'}:{folder / 'site-packages'}", "PYTHONHASHSEED": "1"}
    runs = (sandbox.run("python", command, env=env).expect(0) for _ in range(2))
    return [json.loads(run.stdout.splitlines()[-1]) for run in runs]


def expect_same(sandbox, release, case):
    first, second = play(sandbox, release, *case)
    assert "refusal" not in first
    assert first == second


@pytest.mark.parametrize("case", NUMPY)
def test_a_second_process_goes_on_as_the_first_did(sandbox, case):
    expect_same(sandbox, RELEASES[0], NUMPY[case])


@pytest.mark.slow
@pytest.mark.parametrize("python", ["3.9", "3.12", "3.13", "3.14"])
def test_so_it_does_where_the_runner_looks_into_other_pythons(sandbox, python):
    release = Release(f"{RELEASES[python != '3.9']}+py{python}").installed()
    for name in (
        "caches",
        "sets",
        "threading",
        "variables of main",
        "functions that a round makes",
    ):
        expect_same(sandbox, release, NUMPY[name])
        (sandbox.path / "state").unlink()


@pytest.fixture
def with_libraries():
    return Release(
        f"{RELEASES[1]}+torch+lightning+matplotlib+tensorflow-cpu+xgboost-cpu"
    ).installed()


@pytest.mark.slow
@pytest.mark.parametrize("case", [*TORCH, *OTHER_LIBRARIES])
def test_so_it_does_with_popular_libraries(sandbox, with_libraries, case):
    expect_same(sandbox, with_libraries, {**TORCH, **OTHER_LIBRARIES}[case])


@pytest.mark.slow
def test_persistent_workers_are_refused(sandbox, with_libraries):
    setup = """
        import torch
        loader = torch.utils.data.DataLoader([1], num_workers=1, persistent_workers=True)
    """
    first, _ = play(sandbox, with_libraries, setup, "list(loader)")
    assert first["refusal"].startswith("step.loader cannot be saved: its persistent workers")


@pytest.mark.parametrize(
    ("setup", "step", "refusal"),
    [
        ("global own; own = ctypes.CDLL(None)", "own.rand()", "__main__.own cannot be saved"),
        ("import hashlib; seen = hashlib.md5()", "seen.update(b'')", "step.seen cannot be saved"),
        ("import packing", "pass", "packing.PACKER cannot be saved"),
        ("", "box.own = []; box.key = id(box.own)", "the app keeps the id() of a list"),
        ("", "box.steps = (n for n in [1])", "step.box.steps cannot be saved"),
        (
            "never = threading.Event()",
            "threading.Thread(target=lambda: never.wait(), daemon=True).start(); time.sleep(0)",
            "another thread is still running <lambda>",
        ),
        (
            """
            from concurrent.futures import ThreadPoolExecutor
            local, pool = threading.local(), ThreadPoolExecutor(1)
            """,
            "pool.submit(setattr, local, 'n', 1).result()",
            "step.local cannot be saved: another thread has values in it",
        ),
    ],
    ids=["C library", "hash", "in a library", "id", "generator", "thread", "thread's own values"],
)
def test_what_cannot_be_saved_is_named(sandbox, setup, step, refusal):
    first, _ = play(sandbox, RELEASES[0], setup, step)
    assert first["refusal"].startswith(refusal)


def test_a_large_object_that_is_made_differently_is_named(sandbox):
    _, second = play(sandbox, RELEASES[0], "data = np.random.rand(3_000_000)", "return data[0]")
    assert second["differing"] == ["step.data"]
