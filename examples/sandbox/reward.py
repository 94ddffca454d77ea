"""A reward of your own that runs the reply, which it can only do safely in the sandbox."""

from rl_core import run_sandboxed


def reward(completion, row):
    """Gives 1 if the reply's last word is a Python expression whose value is the answer."""
    expression = completion.rpartition(" ")[2]
    run = run_sandboxed("print(eval(input()))", stdin=expression, cpu_seconds=1)
    return float(run.ok and run.stdout.strip() == str(row["answer"]))
