"""Lets the stock vLLM wheel serve on a CPU. vLLM finds this package only when it is put on PYTHONPATH."""


def platform():
    return "winnow_vllm_cpu.cpu.TestPlatform"
