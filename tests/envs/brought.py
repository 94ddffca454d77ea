"""Rewards as people write them for verl and TRL, and gates of their own."""

import asyncio
import os
import re
import time

import numpy as np


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    found = re.findall(r"\d", solution_str)
    right = found[-1:] == [ground_truth]
    return {"score": 2.0 if right else -1.0, "acc": right, "pred": "".join(found), "index": extra_info["index"]}


def accuracy_reward(completions, answer, **kwargs):
    return [float(reply[0]["content"].endswith(wanted)) for reply, wanted in zip(completions, answer, strict=True)]


def brevity_reward(prompts, completions, completion_ids, trainer_state, **kwargs):
    """It applies to half of the prompts, and compares a reply with the others to its prompt."""
    rewards = []
    for prompt, ids in zip(prompts, completion_ids, strict=True):
        peers = [len(other) for own, other in zip(prompts, completion_ids, strict=True) if own == prompt]
        rewards.append(max(peers) / len(ids) + trainer_state.global_step if prompt[-1]["content"][-1] < "5" else None)
    return rewards


def only_completions(completions):
    return np.array([len(completion) for completion in completions])


def logs(completions, log_metric, log_extra, **kwargs):
    log_metric("group", len(completions))
    log_extra("shouted", [completion.upper() for completion in completions])
    return [1 / len(completion) for completion in completions]


def never_applies(completions, **kwargs):
    return [None] * len(completions)


def too_few(completions, **kwargs):
    return [1.0] * (len(completions) - 1)


def tidy(completion, row):
    return float("um" not in completion)


def doubled(completion, row):
    return 2.0 * completion.endswith(row["answer"])


def after_hashes(data_source, solution_str, ground_truth, extra_info):
    return float(solution_str.endswith(f"#### {ground_truth}"))


in_flight = 0


async def slow_judge(completion, row):
    global in_flight
    in_flight += 1
    await asyncio.sleep(0.5)
    seen = in_flight
    in_flight -= 1
    return {"score": 1, "in_flight": seen, "process": os.getpid()}


async def moody_judge(completion, row):
    match completion:
        case "waits":
            program = await asyncio.create_subprocess_exec("sh", "-c", 'echo $$ > "$0"; exec sleep 600', row["path"])
            await program.wait()
        case "blocks":
            time.sleep(600)
        case "exits":
            os._exit(3)
        case "raises":
            raise ValueError("no verdict")
        case "dawdles":
            time.sleep(0.4)
    await asyncio.sleep(0.2)
    return 1


def hesitations(sample):
    assert len(sample.policy_logprobs) == len(sample.generation_logprobs) == len(sample.completion_ids)
    assert sample.turns[0].text == sample.completion and sample.row["question"] in sample.prompt
    return sample.completion.count("um") + int(sample.row["answer"]) % 2


def is_wrong(sample):
    return sample["reward"] < 1


def fragile(sample):
    if sample.id == "1-0-0":
        time.sleep(600)
    if sample.id == "1-0-1":
        raise ValueError("cannot tell")
    return float("nan") if sample.id == "1-0-2" else False


def is_never_right(sample):
    return True
