"""Measures how much of its host a run uses, under the names that MLflow's page of system metrics expects."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import psutil

_SAMPLE_SECONDS = 1.0
_MEGABYTE = 10**6


class Usage:
    """The processors' and GPUs' values are means since the last call of `take`. The others are those at the call."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._cpu_times = psutil.cpu_times()
        self._gpu_samples: dict[str, list[float]] = defaultdict(list)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._sample_gpus, name="usage", daemon=True).start()

    def take(self) -> dict[str, float]:
        memory = psutil.virtual_memory()
        values = {
            "cpu_utilization_percentage": self._cpu_percentage(),
            "system_memory_usage_megabytes": memory.used / _MEGABYTE,
            "system_memory_usage_percentage": memory.percent,
            "disk_available_megabytes": psutil.disk_usage(str(self._folder)).free / _MEGABYTE,
        }
        with self._lock:
            values |= {name: fmean(samples) for name, samples in self._gpu_samples.items()}
            self._gpu_samples.clear()
        return {f"system/{name}": value for name, value in values.items()}

    def close(self) -> None:
        self._closed.set()

    def _cpu_percentage(self) -> float:
        before = self._cpu_times
        self._cpu_times = now = psutil.cpu_times()
        busy = now.user + now.nice + now.system - (before.user + before.nice + before.system)
        total = busy + now.idle - before.idle
        return 100 * busy / total if total else 0.0

    def _sample_gpus(self) -> None:
        """Reads NVIDIA's driver, if vLLM has brought its library along. That creates no CUDA context."""
        try:
            import pynvml  # type: ignore[import-untyped,import-not-found,unused-ignore]

            pynvml.nvmlInit()
        except Exception:
            return
        while not self._closed.wait(_SAMPLE_SECONDS):
            with suppress(pynvml.NVMLError), self._lock:
                for name, value in _gpu_readings():
                    self._gpu_samples[name].append(value)


def _gpu_readings() -> Iterator[tuple[str, float]]:
    import pynvml

    for number in range(pynvml.nvmlDeviceGetCount()):
        device = pynvml.nvmlDeviceGetHandleByIndex(number)
        yield f"gpu_{number}_memory_usage_megabytes", pynvml.nvmlDeviceGetMemoryInfo(device).used / _MEGABYTE
        yield f"gpu_{number}_utilization_percentage", pynvml.nvmlDeviceGetUtilizationRates(device).gpu
