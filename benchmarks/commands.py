"""Times each command from its start to its end: on the command line, from Python and through a deployment.

The small input is two steps of `smoke`. The large one has 200,000 chats, and 1,024 samples a step.
"""

import json
import os
import random
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import WINNOW, measure
from benchmarks.synthetic import synthetic_run
from benchmarks.workloads import WORDS, chat

_PREFECT = str(Path(WINNOW).with_name("prefect"))
_CHATS = 200_000
_LEDGER_SAMPLES = 100_000
_NEMO_RECIPE = "{policy: {model_name: Qwen/Qwen3-0.6B}, data: {train: {data_path: rows.jsonl}}, grpo: {seed: 1}}"
_VARY = "grpo.overlong_filtering=false,true"

_WITH_A_MODEL = {
    "check": "check smoke {settings}",
    "rehearse": "rehearse smoke {settings}",
    "train": "train smoke {settings}",
    "export": "export latest {folder}/model",
    "eval": "eval smoke {settings} --model latest",
    "chat": "chat latest -m 'Say 3'",
    "replay --regrade": "replay latest --regrade",
    "train --resume": "train --resume latest grpo.max_num_steps=3",
}
_READING = {
    "explain": "explain {run}",
    "explain --search": "explain {run} --search answer --sort reward",
    "query": "query {run} 'SELECT step, avg(reward) FROM samples GROUP BY step'",
    "audit": "audit {run}",
    "replay": "replay {run} grpo.overlong_filtering=false",
    "compare": "compare {run} {run}",
    "report": "report {run}",
}
_SMALL_ONLY = {
    "ab": f"ab smoke {{settings}} --vary {_VARY} --seeds 2",
    "sweep": f"sweep smoke {{settings}} --vary {_VARY} --seeds 1",
    "runs": "runs",
    "deliver": "deliver",
    "import-recipe": "import-recipe {folder}/nemo.yaml --output {folder}/imported.yaml",
}
_FROM_PYTHON = {
    "train": "from deployments.api import train; train('smoke', {overrides!r})",
    "samples": "from rl_core import open_run; open_run({run!r}).samples(columns=['completion', 'reward'])",
    "metrics": "from rl_core import open_run; open_run({run!r}).metrics()",
    "query": "from rl_core import open_run; open_run({run!r}).query('SELECT avg(reward) FROM samples')",
    "audit": "from rl_core import open_run; open_run({run!r}).audit()",
}


def commands(scratch: Path) -> dict[str, dict[str, float]]:
    """Returns the seconds of each command, by input."""
    folder = scratch / "commands"
    folder.mkdir()
    environment = {"WINNOW_HOME": str(folder / "home")}
    small = ["grpo.max_num_steps=2"]
    large = [*small, f"data.train={_write_chats(folder)}", "grpo.num_prompts_per_step=128"]
    warm_up = measure([WINNOW, "train", "smoke", *small, "--json"], environment)
    inputs = {
        "small": (small, warm_up.result["run_dir"]),
        "large": (large, str(synthetic_run(folder / "ledger", _LEDGER_SAMPLES).path)),
    }

    seconds: dict[str, dict[str, float]] = {size: {} for size in inputs}
    for size, (overrides, run) in inputs.items():
        (folder / size).mkdir()
        (folder / size / "nemo.yaml").write_text(_NEMO_RECIPE)
        names = {"settings": shlex.join(overrides), "folder": shlex.quote(str(folder / size)), "run": shlex.quote(run)}
        for name, line in (_WITH_A_MODEL | _READING | (_SMALL_ONLY if size == "small" else {})).items():
            seconds[size][name] = _seconds([WINNOW, *shlex.split(line.format(**names))], environment)
        for name, code in _FROM_PYTHON.items():
            program = code.format(overrides=overrides, run=run)
            seconds[size][f"python: {name}"] = _seconds([sys.executable, "-c", program], environment)

    start = time.perf_counter()
    with _servers(environment) as connected:
        seconds["small"]["up"] = time.perf_counter() - start
        seconds["small"]["deploy"] = _seconds([WINNOW, "deploy"], connected)
        for size, (overrides, _) in inputs.items():
            parameters = ["-p", "recipe=smoke", "-p", f"overrides={json.dumps(overrides)}"]
            for name in ("grpo", "eval", "rehearse"):
                command = [_PREFECT, "deployment", "run", f"{name}/cpu", *parameters, "--watch", "--watch-interval=1"]
                seconds[size][f"deployment: {name}"] = _seconds(command, connected)
    return seconds


def _seconds(command: list[str], environment: Mapping[str, str]) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout[-1500:]}{done.stderr[-1500:]}")
    return time.perf_counter() - start


def _write_chats(folder: Path) -> Path:
    """Writes chats of 2 to 12 words, each with a number of its own."""
    generator = random.Random(0)
    questions = [" ".join(generator.choices(WORDS, k=generator.randint(2, 12))) for _ in range(_CHATS)]
    rows = [{"prompt": chat(f"{text} {number}"), "answer": str(number % 10)} for number, text in enumerate(questions)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "chats.parquet")
    return folder / "chats.parquet"


@contextmanager
def _servers(environment: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Runs `winnow up`, and yields the environment in which commands reach its servers."""
    command = [WINNOW, "up", "--prefect-port=0", "--mlflow-port=0", "--json"]
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE) as process:
        assert process.stdout
        try:
            yield {**environment, **json.loads(process.stdout.readline())["env"]}
        finally:
            process.send_signal(signal.SIGINT)
