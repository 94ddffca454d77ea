"""vLLM imports this module in each worker, because the tests name its class as `worker_extension_cls`."""

from tests.weight_sync import gloo

gloo.install()


class Extension:
    pass
