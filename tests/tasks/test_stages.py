import errno
import gc
import sys
from importlib import import_module
from pkgutil import iter_modules

import pytest
from prefect import Task
from prefect.context import FlowRunContext

import tasks
from rl_core.samples.sample import Sample
from rl_core.store.ledger import Ledger
from tasks import training
from tests.running import command, rows


@pytest.mark.parametrize("name", [module.name for module in iter_modules(tasks.__path__) if not module.ispkg])
def test_every_file_at_the_top_of_the_package_defines_a_task(name):
    module = import_module(f"tasks.{name}")
    assert any(isinstance(value, Task) and value.fn.__module__ == module.__name__ for value in vars(module).values())


def test_importing_the_flow_loads_no_engine():
    """A deployed run claims its GPUs and turns telemetry off only once the flow has started."""
    loaded = command(sys.executable, "-c", "import json, sys, flows.grpo; print(json.dumps(list(sys.modules)))").json
    assert not {"megatron", "transformers", "huggingface_hub"} & set(loaded)


def failing_once(real, calls):
    def function(*arguments):
        calls.append(1)
        if len(calls) == 1:
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(*arguments)

    return function


def test_the_ledger_is_written_again_after_a_passing_error(train, monkeypatch):
    calls = []
    monkeypatch.setattr(Ledger, "write", failing_once(Ledger.write, calls))
    assert len(rows(train())) == 128 and len(calls) == 3


def test_an_update_is_never_repeated(train, monkeypatch):
    calls = []
    monkeypatch.setattr(training, "train_batch", failing_once(training.train_batch, calls))
    with pytest.raises(OSError, match="Stale file handle"):
        train()
    assert len(calls) == 1


@pytest.mark.slow
def test_prefect_keeps_the_links_to_the_runs_first_tasks_but_not_to_earlier_steps(train, monkeypatch):
    linked_task_runs = []

    def look(*arguments, real=training.train_batch):
        links = FlowRunContext.get().run_results.values()
        linked_task_runs.append({state.state_details.task_run_id for state, *_ in links})
        return real(*arguments)

    monkeypatch.setattr(training, "train_batch", look)
    train("grpo.max_num_steps=3")
    first, second, third = linked_task_runs
    made_by_second_step = second - first
    assert made_by_second_step and not made_by_second_step & third
    assert first & third


@pytest.mark.slow
def test_prefect_keeps_no_earlier_steps_samples_alive(train, monkeypatch):
    def steps_in_memory():
        gc.collect()
        return {item.id.split("-")[0] for item in gc.get_objects() if type(item) is Sample and item.task == "kept"}

    def look(*arguments, real=training.train_batch):
        seen.append(steps_in_memory())
        return real(*arguments)

    seen = []
    monkeypatch.setattr(training, "train_batch", look)
    train("data.train.task_name=kept", "grpo.max_num_steps=4")
    assert "4" in seen[3] and not {"1", "2"} & seen[3]
