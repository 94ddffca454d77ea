"""vLLM imports this module in each worker, because the tests name its class as `worker_extension_cls`."""

from rl_core.vllm_plugin.worker import WinnowExtension
from tests.weight_sync import gloo

__all__ = ["WinnowExtension"]

gloo.install()
