"""Many rollouts at once, under the usual limit on open files."""

import sys

import pytest

from benchmarks.rollouts import server_processes
from tests.running import ROOT, command, reward

SCRIPT = """
import json, resource, sys
from contextlib import closing
from pathlib import Path

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

from benchmarks.rollouts import EventLoop, load_recipe, open_queue

logs, first, second, *overrides = sys.argv[1:]
with closing(EventLoop()) as loop:
    queue = open_queue(load_recipe("smoke", overrides), [first, second], loop, Path(logs))
    print(json.dumps([sample.has_reward for sample in queue.draw(1, None).samples]))
"""


@pytest.mark.slow
def test_2048_rollouts_that_share_no_request_pass_under_a_hard_limit_of_1024(tmp_path):
    shape = "grpo={num_prompts_per_step: 2048, num_generations_per_prompt: 1, max_concurrent_rollouts: 2048}"
    with server_processes(tmp_path, delay=0.5) as urls:
        done = command(sys.executable, "-c", SCRIPT, tmp_path, *urls, shape, reward("digit"), cwd=ROOT)
    assert done.json == [True] * 2048 and "left out" not in done.err
