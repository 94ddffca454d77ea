import re
import sys

import pytest

from tests.running import ROOT, command

WITHOUT_A_TRAINER = """
import json, sys
from contextlib import closing
from functools import partial
from rl_core.cluster.jobs import Jobs
from rl_core.config.loading import load_recipe
from rl_core.generator.protocol import Request
from rl_core.cluster.event_loop import EventLoop
from rl_core.run.generator import launch_servers, open_generator
from rl_core.run.plan import plan_run
from rl_core.system.machine import home

recipe = load_recipe("smoke")
plan = plan_run(recipe)
with closing(EventLoop()) as loop:
    jobs = Jobs(home(), home(), recipe.cluster, loop.monitor)
    servers = launch_servers(recipe.policy, plan, jobs)
    generator = open_generator(recipe.policy, plan, servers, loop)
    (prompt,) = plan.chat.encode([plan.chat.render([{"role": "user", "content": "Say 7"}])])
    completion = loop.run(partial(generator.generate, Request(tuple(prompt), 20, temperature=1.0, seed=0)))
print(json.dumps([plan.chat.replies.decode(completion.token_ids), "megatron" in sys.modules]))
"""


@pytest.mark.slow
def test_the_generator_starts_and_answers_without_loading_the_trainer():
    reply, loaded_megatron = command(sys.executable, "-c", WITHOUT_A_TRAINER, cwd=ROOT).json
    assert re.fullmatch(r"(um )*\d", reply) and not loaded_megatron
