"""Agents that need only the standard library. Each is a function, and a program too: `python plain.py NAME`."""

import asyncio
import json
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

AT_IMPORT = dict(os.environ)


def ask(messages, text, variables=os.environ, **options):
    """Returns the messages with the question and its reply."""
    messages = [*messages, {"role": "user", "content": text}]
    body = json.dumps({"messages": messages, **options}).encode()
    headers = {"Authorization": f"Bearer {variables['OPENAI_API_KEY']}"}
    request = urllib.request.Request(f"{variables['OPENAI_BASE_URL']}/chat/completions", body, headers)
    with urllib.request.urlopen(request) as response:
        return [*messages, json.load(response)["choices"][0]["message"]]


def leave_a_process(row):
    detached = subprocess.Popen(["sleep", "1000"], start_new_session=True)
    Path(row["folder"], str(detached.pid)).touch()


def as_told(row):
    """Does what the row's prompt says. The reply to its first request may tell it to crash."""
    task = row["prompt"]
    if task == "silent":
        return "1"
    if task == "broken":
        raise KeyError("no such setting")
    if task == "stale":
        ask([], task, AT_IMPORT | {"OPENAI_API_KEY": "kept from an earlier rollout"})
    history = ask([], task, **({"n": 2} if task == "unserved" else {}))
    if task in ("hang", "leave") or history[-1]["content"] == "crash":
        leave_a_process(row)
        print("Said before the end")
    if task == "hang":
        time.sleep(1000)
    if task == "die":
        os._exit(3)
    if task == "count":
        ask(history, "Again")
        int(history[-1]["content"])
    if task == "overflow":
        ask(history, "x" * 5000)
    if task == "outage":
        raise ConnectionRefusedError("the search server is down")
    while task == "endless":
        ask([], task)
    if history[-1]["content"] == "crash":
        raise ValueError("cannot read the reply")
    if task == "report":
        return json.dumps({"row": row, "variables": dict(os.environ), "folder": str(Path.cwd())})
    return ask(history, "Again")[-1]["content"]


async def as_told_async(row):
    return await asyncio.to_thread(as_told, row)


async def delegate(row):
    """Plans, has three sub-agents go on from the plan at once, and then continues from a summary."""
    plan = await asyncio.to_thread(ask, [], row["prompt"])

    def sub_agent(name):
        return ask(ask(plan, f"Do part {name}"), "Check it")[-1]["content"]

    reports = await asyncio.gather(*(asyncio.to_thread(sub_agent, name) for name in "ABC"))
    summary = await asyncio.to_thread(ask, [], f"So far: {reports!a}")
    return (await asyncio.to_thread(ask, summary, "Finish"))[-1]["content"]


def reward(completion, row):
    if row["prompt"] == "report":
        return {"reward": 1, "seen": json.loads(completion)}
    return float(completion == row.get("answer"))


if __name__ == "__main__":
    print(globals()[sys.argv[1]](json.load(sys.stdin)))
