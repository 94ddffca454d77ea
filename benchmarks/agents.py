"""Measures the CPU time that the flow's process spends on each call of 1,024 agents, on servers that answer at once."""

import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp

_AGENTS = 1024
_GROUP_SIZE = 16
_TURNS = 8
_REPLY_TOKENS = 64
_OBSERVATION = "The tool has run, and this line is one of those that it printed. " * 4
_ROUNDS = 3


async def agent(row: Mapping[str, Any]) -> str:
    """Holds a conversation of `BENCH_TURNS` turns. It uses no client library, which would be slow to start."""
    url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    messages = [{"role": "user", "content": row["question"]}]
    async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
        for turn in range(int(os.environ["BENCH_TURNS"])):
            async with session.post(url, json={"model": "policy", "messages": messages}) as response:
                reply = (await response.json())["choices"][0]["message"]
            messages += [reply, {"role": "user", "content": f"{turn}: {_OBSERVATION}"}]
    return str(reply["content"])


def agents(scratch: Path, count: int = _AGENTS, rounds: int = _ROUNDS) -> dict[str, Any]:
    """Returns the milliseconds a call with eight turns, and how they grow when there are four times as many.

    They include the generator's client and the grading, which run in the same process as the endpoint.
    """
    from benchmarks.rollouts import server_processes  # The agents' workers import this file, and need none of that.

    with server_processes(scratch, delay=0) as urls:
        short, short_tokens = _measure(urls, count, _TURNS, rounds, scratch)
        long, long_tokens = _measure(urls, count // 4, 4 * _TURNS, rounds, scratch)
    return {
        "ratio": short,
        "milliseconds_a_call": {_TURNS: short, 4 * _TURNS: long},
        "mean_context_tokens": {_TURNS: short_tokens, 4 * _TURNS: long_tokens},
        "growth": (long / short) / (long_tokens / short_tokens),
    }


def _measure(urls: Sequence[str], count: int, turns: int, rounds: int, logs: Path) -> tuple[float, float]:
    """Returns the median CPU milliseconds a call, and the mean length of a call's context."""
    from benchmarks import workloads
    from benchmarks.rollouts import open_queue
    from rl_core.cluster.event_loop import EventLoop
    from rl_core.config.loading import load_recipe

    os.environ["BENCH_TURNS"] = str(turns)
    overrides = [
        f"grpo={{num_prompts_per_step: {count // _GROUP_SIZE}, num_generations_per_prompt: {_GROUP_SIZE}}}",
        f"policy={{max_total_sequence_length: 8192, generation: {{max_new_tokens: {_REPLY_TOKENS}}}}}",
        f"env.bench.function={workloads.__file__}:arbitrary",
        f"env.bench.agent={{function: '{__file__}:agent', inherit_env: [BENCH_TURNS]}}",
    ]
    milliseconds = []
    with closing(EventLoop()) as loop:
        queue = open_queue(load_recipe("demo", overrides), urls, loop, logs)
        for step in range(1, rounds + 1):
            start = time.process_time()
            samples = queue.draw(step, on_groups=None).samples
            milliseconds.append(1000 * (time.process_time() - start) / (count * turns))
            if not all(each.has_reward and (len(each.turns), each.context_starts) == (turns, (0,)) for each in samples):
                sys.exit("Rollouts failed or lost their context, so the endpoint's figures would mean nothing.")
    return median(milliseconds), sum(turn.start for each in samples for turn in each.turns) / (count * turns)
