import sys
from contextlib import closing
from types import SimpleNamespace

from rl_core.system import usage
from tests.running import until


def test_each_gpus_load_is_read_from_the_driver(monkeypatch, tmp_path):
    driver = SimpleNamespace(
        NVMLError=OSError,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda number: number,
        nvmlDeviceGetMemoryInfo=lambda device: SimpleNamespace(used=3 * 10**9),
        nvmlDeviceGetUtilizationRates=lambda device: SimpleNamespace(gpu=40 * device),
    )
    monkeypatch.setitem(sys.modules, "pynvml", driver)
    monkeypatch.setattr(usage, "_SAMPLE_SECONDS", 0.01)
    with closing(usage.Usage(tmp_path)) as measured:
        values = until(lambda: "system/gpu_1_utilization_percentage" in (taken := measured.take()) and taken, 10)
    assert (values["system/gpu_1_utilization_percentage"], values["system/gpu_0_memory_usage_megabytes"]) == (40, 3000)
