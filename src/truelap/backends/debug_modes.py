"""The debugging modes that slow a program, and how to turn each off."""

import os
import sys
from collections.abc import Iterator

from truelap.backends import pytorch

ANOMALY_DETECTION, BLOCKING_LAUNCHES = "anomaly detection", "CUDA_LAUNCH_BLOCKING"
# The value of each environment variable that turns its mode on.
_FOR_A_GPU = {
    BLOCKING_LAUNCHES: "1",
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    "TORCH_CUDA_SANITIZER": "1",
    "CUDNN_LOGLEVEL_DBG": "3",
}
_FOR_A_MODULE = {"TRITON_INTERPRET": "triton", "NUMBA_DISABLE_JIT": "numba"}
_JAX_FLAGS = ("jax_debug_nans", "jax_debug_infs", "jax_disable_jit", "jax_check_tracer_leaks")


def active(on_gpu: bool) -> dict[str, str]:
    """The modes that are on in this thread, each with the way to turn it off."""
    found = {name: f"unset {name}" for name in _variables(on_gpu)}
    if (torch := pytorch.loaded()) and torch.is_anomaly_enabled():
        found[ANOMALY_DETECTION] = "remove torch.autograd's set_detect_anomaly or detect_anomaly"
    config = getattr(sys.modules.get("jax"), "config", None)
    return found | {name: f"turn {name} off" for name in _JAX_FLAGS if getattr(config, name, False)}


def _variables(on_gpu: bool) -> Iterator[str]:
    given = os.environ.get
    yield from (name for name, value in _FOR_A_GPU.items() if on_gpu and given(name) == value)
    yield from (n for n, needs in _FOR_A_MODULE.items() if given(n) == "1" and needs in sys.modules)
    if given("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL" and pytorch.rank_and_size():
        yield "TORCH_DISTRIBUTED_DEBUG"
