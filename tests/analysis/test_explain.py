import json
import shutil
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from rl_core.algorithm.masking import mask_batch
from rl_core.analysis.explain import explain
from rl_core.reports.summary import bias_notes
from rl_core.store.ledger import Ledger
from tests.builders import HOSTILE, recipe, sample, with_samples
from tests.running import command, mlflow_of, rows


def test_the_sample_counts_balance_by_gate_step_and_task(cli, gated_run):
    result = cli("explain", gated_run.manifest.run_id, "--json").json
    ledger = rows(gated_run)
    assert result["total"]["masked"] == Counter(row["reasons"][0] for row in ledger if row["reasons"])
    assert result["total"]["masked"].keys() == {"rollout_failed", "non_finite", "env_flag"}
    for counts in [result["total"], *result["steps"].values(), *result["tasks"].values()]:
        assert counts["generated"] == counts["trained"] + sum(counts["masked"].values()) > 0
    assert "ConnectionError: the grader is down" in cli("explain", gated_run.path).out


def test_the_share_of_tokens_without_a_gradient(cli, gated_run, tmp_path):
    teaching = [sample(0, "a", reply=[1] * 4), sample(1, "a", reply=[1] * 6), sample(1, "a", flagged=True)]
    run = with_samples(gated_run, tmp_path, [*teaching, *[sample(1, "b", reply=[1] * 4)] * 2])
    expected = {"generated": 20, "masked_or_dropped": 2, "without_advantage": 8, "share_without_gradient": 0.5}
    assert cli("explain", run.path, "--json").json["tokens"] == expected | {"zeroed": 0}
    assert "50% of the 20 generated tokens" in cli("explain", run.path).out


def test_a_gate_that_is_off_shows_the_samples_that_it_would_mask(cli, gated_run):
    samples = cli("explain", gated_run.path, "--reason", "overlong", "--limit", 99, "--json").json["samples"]
    assert [item["id"] for item in samples] == [row["id"] for row in rows(gated_run) if row["truncated"]] != []
    text = cli("explain", gated_run.path, "--sample", samples[0]["id"]).out
    prompt, reply = (passage["text"] for passage in samples[0]["passages"])
    assert prompt.startswith("<|user|>") and f"  | {prompt}\n  > {reply}\n" in text and "seq_logprob_error" in text


def test_one_bad_token_is_kept_and_shown_though_the_mean_hides_it(cli, gated_run, tmp_path):
    long = sample(reply=[40] * 1000)
    logprobs = long.generation_logprobs.copy()
    logprobs[700] -= 5
    run = with_samples(gated_run, tmp_path, [replace(long, generation_logprobs=logprobs)])
    (row,) = rows(run)
    assert (row["seq_logprob_error_value"], row["worst_logprob_gap"]) == (pytest.approx(1.147, abs=1e-3), 5)
    assert cli("explain", run.path, "--step", 1, "--json").json["samples"][0]["worst_tokens"][0]["position"] == 703


def test_bias_is_named_only_where_there_is_some(tmp_path):
    random = np.random.default_rng(0)
    ledger = Ledger(tmp_path)
    samples = [
        sample(float(random.random() < 0.5), reply=[1] * length, truncated=length > 15, flagged=random.random() < 0.2)
        for length in random.integers(1, 20, 400).tolist()
    ]
    ledger.write(1, mask_batch(samples, recipe()))
    assert list(bias_notes(explain(ledger, [1]))) == [
        "Bias: overlong would mask samples that are longer than the rest."
    ]


def test_model_output_stays_text_in_the_terminal(cli, gated_run, tmp_path):
    text = cli("explain", with_samples(gated_run, tmp_path, HOSTILE).path, "--step", 1).out
    assert "  > <script>window.hit=1</script>[bold]x[/bold]\\x1b[2J" in text and "\x1b" not in text


def test_runs_are_found_by_prefix_and_by_mlflow_id_and_a_remote_one_names_its_host(cli, train, tmp_path):
    run = train("grpo.max_num_steps=1")
    manifest = run.manifest
    link = run.mlflow
    client = mlflow_of(run)[0]
    assert cli("runs", "--json").json["runs"][-1]["run_id"] == manifest.run_id
    for name in ("latest", manifest.run_id[:-2], link.run_id):
        assert cli("explain", name, "--json").json["run_id"] == manifest.run_id
    shutil.move(run.path, tmp_path)
    client.set_tag(link.run_id, "winnow.host", "gpu-7")
    done = cli("explain", link.run_id)
    assert "on the host gpu-7" in done.err and done.status == 2


@pytest.mark.parametrize("arguments", [["--step", 9], ["--reason", "overlng"], ["--sample", "9-9-9"]])
def test_what_the_run_does_not_have_is_bad_input(cli, gated_run, arguments):
    assert cli("explain", gated_run.path, *arguments).status == 2


@pytest.mark.parametrize("name", ["explain", "replay"])
def test_reading_a_run_loads_no_engine_and_no_prefect(gated_run, name):
    program = "import atexit, json, sys; atexit.register(lambda: print(json.dumps(list(sys.modules))))"
    program += "; import deployments.cli.__main__"
    done = command(sys.executable, "-c", program, name, gated_run.path, "--step", 1)
    assert done.status == 0
    assert not {"prefect", "megatron", "torch", "transformers", "mlflow"} & set(json.loads(done.out.splitlines()[-1]))
