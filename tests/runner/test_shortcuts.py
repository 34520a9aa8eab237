"""The runner's shortcut for arrays gives NumPy's own bytes."""

import subprocess

import pytest

from harness import RELEASES, Release
from harness.layout import ROOT

CHECK = """
import io, itertools
import numpy as np
from flwr.common import Array, bytes_to_ndarray, ndarray_to_bytes
from umbel.runner.compat import array_headers

save, load, calls = np.save, np.load, []
np.save = lambda *args, **options: calls.append("save") or save(*args, **options)
np.load = lambda *args, **options: calls.append("load") or load(*args, **options)
array_headers.install()

def facts(array):
    flags = array.flags
    order = flags.c_contiguous, flags.f_contiguous, flags.writeable
    return type(array), array.dtype, array.shape, array.tobytes(), order

chance = np.random.default_rng(0)
types = "? i1 u1 >i2 i4 u8 f2 f4 >f4 f8 c8 S3 U2 M8[s] i4,f8".split()
shapes = [(), (0,), (1,), (5,), (1, 4), (3, 2), (2, 0, 3), (2, 3, 4)]
views = [lambda a: a, lambda a: a.T, lambda a: a[::-1] if a.ndim else a]
for kind, shape, view, _ in itertools.product(types, shapes, views, range(2)):
    array = view(np.asarray(chance.integers(9, size=shape)).astype(kind))
    save(file := io.BytesIO(), array)
    expected = facts(load(io.BytesIO(file.getvalue())))
    assert Array(array).data == ndarray_to_bytes(array) == file.getvalue(), (kind, shape)
    assert facts(Array(array).numpy()) == facts(bytes_to_ndarray(file.getvalue())) == expected

calls.clear()
data = ndarray_to_bytes(Array(np.ones(5, "f4")).numpy())
assert not calls, calls
try:
    bytes_to_ndarray(data[:-1])
except ValueError:
    print("refused")
"""


@pytest.mark.parametrize("release", [Release("1.18.0"), *RELEASES], ids=str)
def test_every_type_shape_and_order_is_as_numpy_has_it(release):
    command = [release.bin / "python", "-B", "-c", CHECK]
    done = subprocess.run(command, cwd=ROOT / "python", capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("refused\n", "")
