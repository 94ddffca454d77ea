"""`winnow chat`, on the weights of real runs."""

import io
import re
import shutil

import pytest

from rl_core import open_run
from rl_core.analysis.reading.listing import Filter, list_samples, prompt_history
from rl_core.analysis.reading.samples import Reader
from rl_core.run.chatting.serving import serving_recipe
from rl_core.store.folder import RunFolder
from tests.builders import smoke
from tests.running import write_rows

GREEDY = "policy.generation.val_temperature=0"


def greedy_reply(folder, prompt, tokens):
    """The plain way: transformers continues the text."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(prompt, add_special_tokens=False, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, do_sample=False, max_new_tokens=tokens)
    return tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def test_a_checkpoint_answers_as_transformers_does_and_keeps_the_conversation(cli, gated_run, tmp_path):
    arguments = ["--step", 1, "-m", "One", "-m", "Two", "-m", "/new", "-m", "One", "--json"]
    result = cli("chat", gated_run.path, GREEDY, *arguments).json
    first, second, again = result["turns"]
    assert cli("export", gated_run.path, tmp_path / "model", "--step", 1).status == 0
    assert result["step"] == 1 and first == again
    assert first["reply"] == greedy_reply(tmp_path / "model", first["seen"], first["tokens"])
    assert "Two" in second["seen"] and "One" not in second["seen"]
    assert not list(gated_run.path.parents[1].glob("chat-*"))


def test_lines_of_standard_input_are_messages_and_a_seed_repeats_the_replies(cli, gated_run, monkeypatch):
    def turns(*arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffa\\\nb\r\n\nc"))
        return cli("chat", gated_run.path, "policy.generation.val_temperature=5", "--json", *arguments).json["turns"]

    first = turns()
    assert [turn["message"] for turn in first] == ["a\nb", "c"]
    assert first == turns() != turns("--seed", 1)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--step", 9], "none of step 9"),
        (["grpo.seed=1"], "grpo.seed has no effect on a chat"),
        (["policy.generation.vllm_cfg.urls=[http://127.0.0.1:1]"], "starts its own generator"),
        (["policy.max_total_sequence_length=64", "-m", "x" * 100], "no room in a context of 64"),
        (["-m", "\udcff"], "not text"),
        (["-m", "/image"], "/image needs a file"),
        (["-m", f"/image {__file__}"], "cannot be shown to the model"),
    ],
)
def test_bad_input_is_refused(cli, gated_run, arguments, complaint):
    done = cli("chat", gated_run.path, *arguments, "-m", "Hello")
    assert done.status == 2 and complaint in done.err


@pytest.mark.slow
def test_a_message_gets_the_runs_own_template_and_prompt_files_without_its_data(train, cli, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "t.jinja").write_text("{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}{{ mark }}")
    (project / "prompt.txt").write_text("Solve {} now\n")
    (project / "system.txt").write_text("Be brief.")
    data = write_rows(project / "rows.jsonl", [{"question": "1+1", "answer": "2"}])
    run = train(
        f"data.train={data}",
        f"data.default={{prompt_file: {project}/prompt.txt, system_prompt_file: {project}/system.txt}}",
        f"policy.tokenizer={{chat_template: {project}/t.jinja, chat_template_kwargs: {{mark: '>'}}}}",
    )
    run = RunFolder(shutil.copytree(run.path, tmp_path / "moved"))
    data.unlink()
    (project / "t.jinja").unlink()

    def seen(*arguments):
        return cli("chat", run.path, "-m", "1+1", "--json", *arguments).json["turns"][0]["seen"]

    assert seen() == open_run(run.path).samples()["prompt"][0].as_py() == "[system:Be brief.][user:Solve 1+1 now]>"
    assert seen("--system", "Hi") == "[system:Hi][user:Solve 1+1 now]>"
    (project / "prompt.txt").write_text("Other {}")
    assert "has changed since the run began" in cli("chat", run.path, "-m", "1+1").err
    assert seen("--bare") == "[user:1+1]>"


@pytest.mark.slow
def test_a_run_whose_rows_got_no_template_continues_a_message_as_plain_text(train, cli, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{n}+1=", "completion": f"{n + 1}"} for n in range(4)])
    short = ("policy.train_global_batch_size=2", "sft.max_num_steps=1", "sft.val_at_start=false")
    run = train(f"data.train={data}", *short, recipe="smoke-sft")

    def seen(*arguments):
        done = cli("chat", run.path, "policy.generation.max_new_tokens=2", "-m", "1+1=", "--json", *arguments)
        return done.json["turns"][0]["seen"]

    assert seen() == seen("--bare") == "1+1="
    assert "Be brief." in seen("--system", "Be brief.")
    (tmp_path / "t.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    assert seen(f"policy.tokenizer.chat_template={tmp_path}/t.jinja") == "[1+1=]"


def test_a_chat_needs_no_reference_model(gated_run, tmp_path):
    run = RunFolder(shutil.copytree(gated_run.path, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints")))
    run.write_recipe(smoke("loss_fn.reference_policy_kl_penalty=0.1", "policy.reference_model_name=gone/model"))
    assert serving_recipe(run, []).policy.reference_model_name is None


@pytest.mark.verify
@pytest.mark.parametrize("recipe", ["smoke-sft", "smoke-dpo"])
def test_a_run_on_stored_samples_can_be_talked_to_and_read(train, cli, recipe):
    run = train(recipe=recipe)
    first = open_run(run.path).samples(1).to_pylist()[0]
    question = re.search(r"<\|user\|>(.*?)<", first["prompt"])[1]
    (turn,) = cli("chat", run.path, GREEDY, "policy.generation.max_new_tokens=8", "-m", question, "--json").json[
        "turns"
    ]
    assert turn["seen"] == first["prompt"] and turn["reply"] == greedy_reply(run.final, turn["seen"], turn["tokens"])

    members = Reader(run, "train").group(1, first["id"]).members
    assert [member.preferred for member in members] == ([True, False] if "dpo" in recipe else [None])
    piece = members[0].passages[1].pieces[0]
    assert members[0].reward is piece.gap is None and piece.advantage > 0
    for split in ("train", "validation"):
        (found, *_) = list_samples(run, Filter(split=split)).samples
        assert Reader(run, split).sample(found.step, found.id).prompt_id == found.prompt_id
        assert prompt_history(run, split, found.prompt_id)[-1].step == found.step
