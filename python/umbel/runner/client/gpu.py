"""Looks at a worker's GPU after a message.

Before it, a look would start CUDA, and the app could then neither configure that nor fork.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

from ..channel import fields
from ..channel.frames import encodable

# `crates/common/host/src/gpus.rs` sets this to the worker's `CUDA_VISIBLE_DEVICES`.
_GIVEN = "UMBEL_GPUS"
# These may be what the app trains with, and have no harmless way to ask whether they can.
_UNASKED = ("catboost", "cupy", "lightgbm", "mxnet", "numba.cuda", "onnxruntime", "xgboost")
# CUDA's libraries report a lack of memory in many ways, and not through PyTorch's allocator.
_OF_LIBRARY = re.compile(r"CU[A-Z]+_STATUS_|CUDA error|out of memory")
# Of the ids of `sys.monitoring`, this is no debugger's or profiler's.
_TOOL = 4


def _starts_in_a_child(cuda: Any) -> bool:
    with warnings.catch_warnings():
        # Python warns of a fork beside threads. This child runs none of the app's code.
        warnings.simplefilter("ignore")
        child = os.fork()
    if child == 0:
        try:
            cuda.init()
            os._exit(0)
        finally:
            os._exit(1)
    with contextlib.suppress(ChildProcessError):
        return os.waitpid(child, 0)[1] == 0
    return False


def _try_torch(torch: Any) -> None:
    # An app that has left CUDA alone may mean to start it in a child of its own.
    if torch.cuda.is_initialized() or not _starts_in_a_child(torch.cuda):
        torch.cuda.init()
        # This needs a context, which a GPU that is full or another process's does not give.
        torch.cuda.mem_get_info()


def _try_tensorflow(tensorflow: Any) -> None:
    if not tensorflow.config.list_physical_devices("GPU"):
        raise RuntimeError("it lists no GPU")


def _try_jax(jax: Any) -> None:
    if jax.default_backend() == "cpu":
        raise RuntimeError("its backend is the CPU")


_FRAMEWORKS: dict[str, Callable[[Any], None]] = {
    "torch": _try_torch,
    "tensorflow": _try_tensorflow,
    "jax": _try_jax,
}


def _started_cuda() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda and cuda.is_initialized() else None


class Gpu:
    def __init__(self) -> None:
        self._given = os.environ.get(_GIVEN, "")
        self._is_usable = False
        # PyTorch's counts, as of the last message.
        self._allocations = self._shortages = 0
        self._has_library_failed = False

    def listen(self) -> None:
        """Notes the errors that the app catches too, which Python allows from 3.12."""

        def note(_code: object, _offset: int, error: BaseException) -> None:
            if isinstance(error, RuntimeError) and _OF_LIBRARY.search(str(error.args[:1])):
                self._has_library_failed = True

        monitoring = getattr(sys, "monitoring", None)
        if monitoring and monitoring.get_tool(_TOOL) is None:
            monitoring.use_tool_id(_TOOL, "umbel")
            monitoring.register_callback(_TOOL, monitoring.events.RAISE, note)
            monitoring.set_events(_TOOL, monitoring.events.RAISE)

    def failure(self, *, is_trial: bool) -> str | None:
        """Why the app has had to do without the worker's GPU. Most apps then train on the CPU."""
        # An app that hides the GPU itself knows what it does.
        if not self._given or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return None
        # Beside other workers, a later message may be the first that needs a context, and get none.
        if self._is_usable and not (is_trial and _started_cuda()):
            return None
        causes = []
        for name in filter(sys.modules.get, _FRAMEWORKS):
            try:
                _FRAMEWORKS[name](sys.modules[name])
            except Exception as error:
                causes.append(f"{name} cannot use it: {' '.join(str(error).split()):.300}")
            else:
                self._is_usable = True
                return None
        if not causes or (not _started_cuda() and any(map(sys.modules.get, _UNASKED))):
            return None
        cause = encodable("; ".join(causes))
        return f"the ClientApp was given GPU {self._given}, but {cause}"

    def measure(self) -> fields.GpuUse:
        """PyTorch counts each time that it runs out of memory, also where that error is caught.

        Its own convolutions catch it, and go on with an algorithm that gives other last digits.
        """
        use: fields.GpuUse = {}
        cuda = _started_cuda()
        # `failure` has the words for a GPU that does not answer.
        with contextlib.suppress(AttributeError, KeyError, RuntimeError):
            if cuda and cuda.get_allocator_backend() == "native":
                stats = cuda.memory_stats()
                allocations, shortages = stats["allocation.all.allocated"], stats["num_ooms"]
                # The app may have reset the counts.
                use["has_run_out"] = shortages not in (0, self._shortages)
                use["allocations"] = max(allocations - self._allocations, 0)
                self._allocations, self._shortages = allocations, shortages
                if allocations:
                    free, total = cuda.mem_get_info()
                    reserved, peak = (
                        stats[f"reserved_bytes.all.{it}"] for it in ("current", "peak")
                    )
                    use["memory"] = {
                        "total": total,
                        "free": free,
                        "reserved": reserved,
                        "peak": peak,
                    }
        if self._has_library_failed:
            use["has_run_out"], self._has_library_failed = True, False
        return use


def has_run_out() -> bool:
    """Whether this process has ever been short of a GPU's memory."""
    cuda = _started_cuda()
    return bool(cuda and cuda.memory_stats().get("num_ooms"))


def free_memory() -> None:
    """A warm worker may share its GPU with other nodes, and with the ServerApp."""
    if cuda := _started_cuda():
        cuda.empty_cache()
