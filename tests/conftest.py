import os

import pytest
from hypothesis import settings

from rl_core.machine import turn_telemetry_off

turn_telemetry_off()
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
for name in [name for name in os.environ if name.startswith(("WINNOW_", "PREFECT_API_", "MLFLOW_TRACKING_"))]:
    del os.environ[name]

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """One WINNOW_HOME for all tests, so that they share the tiny model and the databases."""
    folder = tmp_path_factory.mktemp("home")
    os.environ["WINNOW_HOME"] = str(folder)
    return folder
