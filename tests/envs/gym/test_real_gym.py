"""Against the servers of the nemo-gym package, in the environment that `make test-all` sets up."""

import asyncio
import json
import sys
from contextlib import closing
from pathlib import Path

import httpx
import psutil
import pytest

from rl_core import BadInput
from rl_core.cluster.children import ProcessMonitor, free_port
from rl_core.config.environments import NemoGym
from rl_core.data.prepare import prepare_datasets
from rl_core.envs.endpoint.server import Endpoint
from rl_core.envs.gym.servers import load_config, servers_token, start_servers
from tests.builders import recipe, smoke
from tests.envs.test_tools import FORGETFUL
from tests.listeners import open_routes
from tests.rollout.scripted import call, stage
from tests.running import ASYNC, ROOT, alive, logged, rows, write_rows

pytestmark = pytest.mark.gym

PYTHON = ROOT / ".cache/nemo-gym/bin/python"
GYM = "data.default.env_name=nemo_gym", "~env.own"


@pytest.fixture(scope="module")
def package():
    assert PYTHON.exists(), "NeMo Gym's environment is missing: run `make test-all`."
    return next(PYTHON.parents[1].glob("lib/python3.*/site-packages/resources_servers"))


@pytest.fixture(scope="module")
def agents(package, tmp_path_factory):
    """Running agents, and the override that attaches to them. Gym's reasoning parser is on."""
    files = [
        str(Path(__file__).with_name("flagging.yaml")),
        "resources_servers/workplace_assistant/configs/workplace_assistant.yaml",
    ]
    settings = NemoGym(config_paths=files, python=str(PYTHON))
    port = free_port()
    with closing(ProcessMonitor()) as monitor:
        endpoint = Endpoint()
        endpoint.root = f"http://127.0.0.1:{port}"
        urls = start_servers(settings, endpoint, tmp_path_factory.mktemp("gym"), monitor)
        yield f"env.nemo_gym={json.dumps({'agents': urls, 'port': port, 'token': endpoint.token})}"


@pytest.fixture(scope="module")
def workplace(agents, package):
    return recipe(
        agents,
        f"data.train={package}/workplace_assistant/data/example.jsonl",
        "data.train.agent=workplace_assistant_simple_agent",
        "data={shuffle: false, default: {env_name: nemo_gym}}",
        "policy={max_total_sequence_length: 32768, generation: {temperature: 0.6}}",
        f"policy.tokenizer.chat_template={json.dumps(FORGETFUL)}",
        "grpo={num_prompts_per_step: 5, num_generations_per_prompt: 3}",
    )


def solver(scene):
    """Thinks, looks something up, makes the calls of the row's ground truth one at a time, and says that it is done."""
    (prompts,) = scene.checked.datasets.train

    def script(text, request):
        (row,) = [prompts[n].row for n in range(len(prompts)) if prompts[n].messages[-1]["content"] in text]
        calls = [call(truth["name"], **json.loads(truth["arguments"])) for truth in row["ground_truth"]]
        replies = [call("company_directory_find_email_address", name="carlos"), *calls, "Done."]
        return f"<think>seed {request.seed}</think>{replies[text.count('<|tool|>')]}"

    return script


def test_a_training_step_on_multiple_choice_with_servers_that_winnow_starts(train, package):
    servers = f"env.nemo_gym={{python: {PYTHON}, config_paths: [resources_servers/mcqa/configs/mcqa.yaml]}}"
    run = train(
        *GYM,
        servers,
        f"data.train={package}/mcqa/data/example.jsonl",
        "grpo={num_prompts_per_step: 2, max_num_steps: 1}",
    )
    assert [(row["fate"], row["failure"], row["reward"]) for row in rows(run)] == [("trained", None, 0)] * 16
    assert logged(run, "train/token_mult_prob_error")[0][1] < 1.001 and logged(run, "train/lr")


def test_every_route_of_every_server_needs_the_token(agents):
    token = servers_token(Endpoint(json.loads(agents.partition("=")[2])["token"]))
    servers = [
        process
        for process in alive(psutil.Process().children(recursive=True))
        if "without_ray" in str(process.cmdline())
    ]
    ports = [each.laddr.port for process in servers for each in process.net_connections() if each.status == "LISTEN"]
    assert len(ports) == 5
    for url in (f"http://127.0.0.1:{port}" for port in ports):
        schema = httpx.get(f"{url}/{token}/openapi.json", timeout=60).json()
        assert schema["paths"] and open_routes(url, schema) == open_routes(f"{url}/{'0' * 64}", schema) == set()


def test_the_right_calls_score_1_and_concurrent_twins_keep_their_own_tokens(workplace):
    with stage(workplace) as scene:
        samples = scene.play(solver(scene))
        assert [(s.reward, s.failure, s.truncated) for s in samples] == [(1, None, False)] * 15
        for sample in samples:
            scene.assert_tokens_are_as_sampled(sample)
            assert len(sample.turns) >= 3 and scene.generated(sample)[0].startswith(f"<think>seed {sample.seed}<")
        assert {request.temperature for request in scene.generator.requests} == {0.6}  # the rows ask for 1.0
        assert {s.reward for s in scene.play(lambda *_: "I will not.")} == {0}


def test_a_weight_sync_in_mid_conversation_shows_in_the_turns_versions(workplace):
    with stage(workplace) as scene:
        solve = solver(scene)

        async def script(text, request):
            if "<|tool|>" in text and not scene.generator.version:
                await scene.generator.update(1, lambda version: asyncio.sleep(0), in_flight=True)
            return solve(text, request)

        samples = scene.play(script)
    assert all(sample.reward == 1 and sample.turns[-1].weight_version == 1 for sample in samples)
    assert any(sample.weight_version == 0 for sample in samples)


def test_an_overflow_in_mid_conversation_is_truncation(workplace):
    with stage(workplace) as scene:
        context = int(scene.checked.datasets.train[0].column("length").max()) + 400
        samples = scene.play(lambda *_: call("email_search_emails", query="update"), context)
        assert all(sample.truncated and sample.turns and sample.failure is None for sample in samples)
        scene.assert_tokens_are_as_sampled(samples[0])


@pytest.mark.parametrize("mode", [(), ASYNC], ids=["sync", "async"])
@pytest.mark.parametrize("on", [True, False])
def test_both_flags_go_through_the_gate_and_an_agents_error_spares_its_siblings(train, agents, tmp_path, on, mode):
    lines = [
        {"responses_create_params": {"input": [{"role": "user", "content": "Say 1"}]}, "treatment": treatment}
        | {"agent_ref": {"type": "responses_api_agents", "name": "flagging_agent"}}
        for treatment in ("none", "top", "nested", "error")
    ]
    data = f"data.train={write_rows(tmp_path / 'rows.jsonl', lines)}"
    shape = "grpo={num_prompts_per_step: 4, num_generations_per_prompt: 4}"
    run = train(*GYM, *mode, agents, data, shape, f"env.should_mask_flagged_samples={on}")
    flagged = ("env_flag",) if on else ()
    expected = {"rows:1": (), "rows:2": flagged, "rows:3": flagged, "rows:4": ("rollout_failed",)}
    assert {(row["prompt_id"], tuple(row["reasons"])) for row in rows(run)} == set(expected.items())
    assert logged(run, "train/num_valid_samples") == [(step, 4 if on else 12) for step in (1, 2)]
    assert logged(run, "train/gates/env_flag/fired") == [(1, 8), (2, 8)]
    assert logged(run, "train/reward/correctness") == [(1, 1), (2, 1)]
    assert all(row["correct"] and row["reward_parts"]["luck"] < 0 for row in rows(run) if not row["failure"])


def resolved(*files, **overrides):
    config, _ = load_config(
        NemoGym(config_paths=list(files), python=str(PYTHON), overrides=overrides), "http://unused", ""
    )
    return config


def test_directives_includes_and_overrides_are_resolved_as_in_gym(package, tmp_path):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/inner.yaml").write_text("base: {kept: inner, changed: inner, gone: inner}")
    (tmp_path / "configs/outer.yaml").write_text(
        "config_paths: [configs/inner.yaml, benchmarks/mmlu_pro/config.yaml]\n"
        "base: {changed: outer}\n"
        "copied: {_copy: base, _delete_key: gone}\n"
    )
    config = resolved(str(tmp_path / "configs/outer.yaml"), copied={"added": "${policy_base_url}"})
    assert config["copied"] == {"kept": "inner", "changed": "outer", "added": "http://unused"}
    server = config["mmlu_pro_mcqa_resources_server"]["resources_servers"]["mcqa"]
    assert (server["entrypoint"], server["grading_mode"]) == ("app.py", "lenient_answer_colon_md")
    assert "mcqa" not in config and "mcqa_simple_agent" not in config


def test_what_gym_refuses_and_an_interpreter_without_gym_are_bad_input(package):
    with pytest.raises(BadInput, match=r"'absent\.yaml' was not found"):
        resolved("absent.yaml")
    with pytest.raises(BadInput, match="not an interpreter that has nemo-gym"):
        load_config(NemoGym(config_paths=["a.yaml"], python=sys.executable), "http://unused", "")


@pytest.mark.verify
def test_every_example_file_of_the_package_loads_whole_or_says_what_is_unsupported(package):
    files = sorted(package.parent.glob("*/*/data/example*.jsonl"))
    loaded = 0
    for file in files:
        try:
            (report,) = prepare_datasets(
                smoke(GYM[0], f"data={{train: {file}, validation: null}}"), {}, None, 2**30
            ).reports
        except BadInput as error:
            assert ("not valid JSON" if file.read_bytes().startswith(b"<PLACEHOLDER") else "supported") in str(error)
        else:
            assert report.rows == sum(bool(line.strip()) for line in file.read_bytes().splitlines()), file
            loaded += 1
    assert loaded > 0.8 * len(files) > 50
