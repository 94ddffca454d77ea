"""The process that uses the GPU. It runs each check that the supervisor names."""

import gc
import os
import platform
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_bundle import agreement, kernels, speed, state
from benchmarks.gpu_bundle.options import Options
from benchmarks.gpu_bundle.result import Result
from benchmarks.gpu_bundle.workloads import pretend_workload, qwen3_workload, small_workload
from rl_core.errors import describe
from rl_core.model.families import families
from rl_core.trainer.kernels.choice import FAST_PATHS

type Check = Callable[[Result], None]


def serve(connection: Connection, options: Options, scratch: Path) -> None:
    if not (options.pretend or torch.cuda.is_available()):
        sys.exit("torch finds no GPU. To try the bundle without one, add --pretend.")
    os.environ["WINNOW_HOME"] = str(scratch)  # The tiny models are written there.
    checks = all_checks(options, scratch)
    with _device(options):
        environment = {"gpu": torch.cuda.get_device_name(), "python": platform.python_version()}
    environment |= {name: version(name) for name in ("torch", "triton", "numpy", "transformers", "megatron-core")}
    connection.send((environment, list(checks)))
    while True:
        name = connection.recv()
        print(f"== {name}")
        connection.send(_run(checks[name], options))


def all_checks(options: Options, scratch: Path) -> dict[str, Check]:
    """Returns the checks in their order. Those that wait for the disk come last."""
    large = pretend_workload(scratch) if options.pretend else qwen3_workload(scratch)
    small = small_workload(scratch)
    checks: dict[str, Check] = {}
    for name, path in FAST_PATHS.items():
        for dtype in path.gpu_dtypes if find_spec(path.package) else ():
            precision = str(dtype).removeprefix("torch.")
            checks[f"kernel/{name}/{precision}"] = partial(kernels.check_fast_path, large, name, dtype)
    checks["kernel/adam"] = partial(kernels.check_adam, small)
    for family in families():
        for precision in agreement.LIMITS:
            checks[f"family/{family}/{precision}"] = partial(agreement.check_family, family, precision)
    checks["timed-model"] = partial(agreement.check_timed_model, large)
    checks["speed/fused"] = partial(speed.time_trainer, large, "auto", options.peak_tflops)
    checks["speed/transformers"] = partial(speed.time_transformers, large, options.peak_tflops)
    checks["speed/plain"] = partial(speed.time_trainer, large, "plain", options.peak_tflops)
    for name, check in (("offload", state.check_offload), ("checkpoint", state.check_checkpoint)):
        checks[f"{name}/distributed-optimizer"] = partial(check, small, distributed=True)
        checks[f"{name}/timed-model"] = partial(check, large, distributed=False)
    return checks


def _run(check: Check, options: Options) -> Result:
    result = Result("passed")
    try:
        with _device(options):
            check(result)
            torch.cuda.synchronize()  # A kernel's error appears later than its launch.
            gc.collect()
            torch.cuda.empty_cache()
    except Exception as error:
        traceback.print_exc()
        result.status = "raised"
        result.problems.append(f"{describe(error)}\n{traceback.format_exc()}")
    return result


def _device(options: Options) -> AbstractContextManager[Any]:
    if not options.pretend:
        return nullcontext()
    from tests.pretend_gpu.device import pretend_gpu  # It needs torch's private names, which a real run must not.

    return pretend_gpu()
