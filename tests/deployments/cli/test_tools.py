"""Tools and Gym's agents, through `winnow eval`."""

import httpx
import pytest

from rl_core.cluster.children import free_port
from tests.chat import store_tools
from tests.chat.call_formats import model_with
from tests.rollout.scripted import call
from tests.running import write_rows
from tests.serving import serving

pytestmark = pytest.mark.slow

TOOLS = """
class Calculator:
    def __init__(self, row): ...

    def invert(self, number: int) -> float:
        "Divides 1 by a number."
        return 1 / number

    def reward(self, completion):
        return 1

class Shelf:
    def __init__(self, row):
        self.got = None

    def put(self, tags: list[str], place: dict[str, int], note: str):
        "Puts things away."
        self.got = tags, place, note

    def reward(self, completion):
        return float(self.got == (["a", "b"], {"shelf_no": 1}, "['c']"))
"""
AS_PYTHON = {"tags": ["a", "b"], "place": {"shelf_no": 1}, "note": ["c"]}
ROOMY = (
    "policy={max_total_sequence_length: 8192, sequence_packing: {train_mb_tokens: 8192}}",
    "policy.generation.max_new_tokens=400",
)


@pytest.fixture
def asked(evaluated, project, tmp_path):
    """Evaluates one prompt, to which the model says these things in turn. Returns the reply and the model's prompts."""
    project("tools.py", TOOLS)
    write_rows(tmp_path / "rows.jsonl", [{"question": "Go"}])

    def asked(said, *settings):
        def script(prompt, request):
            prompts.append(prompt)
            return said[len(prompts) - 1]

        prompts = []
        (reply,) = evaluated(script, "smoke", "data.validation=rows.jsonl", *settings)
        return reply, prompts

    return asked


def test_a_tools_error_is_told_to_the_model_unless_errors_mask(asked):
    said = [call("invert", number=0), "Done"]
    settings = "env.own.tools=tools.py:Calculator", "policy.generation.max_new_tokens=100"
    reply, prompts = asked(said, *settings)
    assert "Error: ZeroDivisionError" in prompts[1] and (reply["reward"], reply["failure"]) == (1, None)
    reply, prompts = asked(said, *settings, "env.own.on_error=mask")
    assert len(prompts) == 1 and "ZeroDivisionError" in reply["failure"]


def test_values_that_a_template_writes_as_python_reach_the_tool_as_its_hints_say(asked):
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in AS_PYTHON.items())
    said = [f"<tool_call>\n<function=put>\n{parameters}</function>\n</tool_call>", "Done"]
    reply, _ = asked(said, "env.own.tools=tools.py:Shelf", f"policy.model_name={model_with('qwen3_coder_v2')}", *ROOMY)
    assert reply["reward"] == 1


@pytest.mark.parametrize("template", ["gptoss", "qwen3_coder_v2"])
def test_the_model_sees_every_field_and_choice_of_a_tool(asked, template):
    tools = f"env.own.tools={store_tools.__file__}:Store"
    _, (prompt,) = asked(["Done"], tools, f"policy.model_name={model_with(template)}", *ROOMY)
    words = ["shelf_no", "gently", "roughly", "weight_in_grams", "inner_crates", "only_kind", "702", "leftward"]
    assert [word for word in words if word not in prompt] == []


def test_an_agent_gets_a_stream_but_400_for_two_choices(evaluated, tmp_path):
    def agent(method, path, row):
        if method == "GET":
            return 200, {}
        request = row["responses_create_params"]
        body = {"messages": request["input"], "metadata": request["metadata"], **row["wants"]}
        answer = httpx.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body, timeout=120, verify=False)
        statuses[request["input"][0]["content"]] = answer.status_code
        return 200, {"reward": 1.0}

    port = free_port()
    statuses = {}
    wishes = {"plain": {"n": 1}, "stream": {"stream": True}, "two": {"n": 2}}
    rows = [
        {"responses_create_params": {"input": [{"role": "user", "content": name}]}, "wants": options}
        for name, options in wishes.items()
    ]
    data = f"data.validation={{data_path: {write_rows(tmp_path / 'rows.jsonl', rows)}, env_name: nemo_gym}}"
    with serving(agent) as url:
        gym = f"env.nemo_gym={{port: {port}, token: theirs, agents: {{a: '{url}'}}}}"
        plain, stream, two = evaluated(lambda *_: "Yes", "smoke", data, gym)
    assert statuses == {"plain": 200, "stream": 200, "two": 400}
    assert plain["reward"] == stream["reward"] == 1 and "n: 2" in two["failure"]
