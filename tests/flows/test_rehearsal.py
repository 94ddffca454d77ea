"""The models are configs of the published shapes, with a small tokenizer and no weights."""

import json

import pytest
from transformers import AutoConfig, AutoTokenizer

from benchmarks.gpu_plan.memory import gpu_recipes
from benchmarks.gpu_plan.shapes import SHAPES
from rl_core import WinnowError
from rl_core.config.loading import BUNDLED, load_recipe
from rl_core.model.source import describe_model
from rl_core.model.tiny import byte_tokenizer
from rl_core.model.twin import build_twin
from rl_core.run.memory.footprint import layout_on_gpus
from rl_core.run.rehearsal.twin_recipe import step_layouts
from rl_core.store.folder import RunFolder
from tests.builders import recipe
from tests.flows.test_images import on_pictures
from tests.random_models import ARCHITECTURES, random_model
from tests.running import BROUGHT, ROOT, USER_CODE, WINNOW, command, mlflow_of, reward, write_rows

GYM = ROOT / ".cache/nemo-gym"


@pytest.fixture(scope="module")
def rehearse(prefect_server):
    from flows.rehearsal import rehearse

    return rehearse


def tokenizer_of_words():
    """Returns a real vocabulary with a template that shows tools. In bytes, Gym's tools would be 16,000 tokens."""
    tiny = byte_tokenizer()
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", chat_template=tiny.chat_template)
    tokenizer.add_tokens(list(tiny.added_tokens_decoder.values()), special_tokens=True)
    tokenizer.eos_token = tiny.eos_token
    return tokenizer


def stand_ins(name, folder):
    """Returns the overrides that replace what a bundled recipe would download."""
    config = load_recipe(name)
    AutoConfig.for_model(**SHAPES[config.policy.model_name]).save_pretrained(folder / "model")
    overrides = [f"policy.model_name={folder}/model"]
    if "nemo_gym" in config.environments:
        tokenizer_of_words().save_pretrained(folder / "model")
        (rows,) = GYM.glob("lib/python3.*/site-packages/resources_servers/workplace_assistant/data/example.jsonl")
        data = f"data.train.data_path={rows}", "data.train.split_validation_size=1"
        return [*overrides, *data, f"env.nemo_gym.python={GYM}/bin/python", "policy.max_total_sequence_length=32768"]
    byte_tokenizer().save_pretrained(folder / "model")
    overrides.append(f"data.train.data_path={BUNDLED}/data/arithmetic-train.jsonl")
    if config.data.validation:
        return [*overrides, f"data.validation.data_path={BUNDLED}/data/arithmetic-validation.jsonl"]
    return [*overrides, "data.train.split_validation_size=16"]


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "qwen3-30b-a3b" else pytest.mark.verify)
        for name in gpu_recipes()
    ],
)
def test_a_bundled_gpu_recipe_rehearses_and_reaches_no_launcher_or_tracker(name, tmp_path, prefect_server):
    outside = {"WINNOW_CLUSTER__LAUNCHER": "[/no/launcher]", "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/other.db"}
    done = command(WINNOW, "rehearse", name, *stand_ins(name, tmp_path), "--gpu=h100-80gb", "--json", **outside)
    assert done.status == 0, done.err
    history = done.json["history"]
    assert [step["step"] for step in history if step["train/grad_norm"] > 0 and "validation/accuracy" in step] == [1, 2]
    assert "fits h100-80gb" in str(done.json["proved"]) and "vLLM" in str(done.json["not_proved"])
    assert not (tmp_path / "other.db").exists()


@pytest.mark.slow
def test_a_rehearsal_keeps_the_gates_and_the_mode_and_is_marked(rehearse):
    settings = "grpo={overlong_filtering: true, use_dynamic_sampling: true}"
    scaling = "grpo.reward_scaling={enabled: true, source_min: 2, source_max: 3}"
    gate = f"grpo.gates.wrong.function={BROUGHT}:is_never_right"
    found = rehearse("smoke", [settings, scaling, gate, "policy.train_global_batch_size=16"])
    run = RunFolder(found.run_dir)
    series = run.journal.series()
    assert run.manifest.rehearsal and mlflow_of(run)[1].data.tags["winnow.rehearsal"] == "true"
    assert series["train/gates/overlong/enabled"] == {1: 1, 2: 1} and min(series["train/grad_norm"].values()) > 0
    assert "grpo.gates.wrong.enabled=false" in str(found.not_proved)
    assert "The reward scores 180 rows of digits-train (train). 180 references count as correct." in found.proved


@pytest.mark.verify
def test_a_run_with_images_rehearses_with_its_tower_trained(rehearse, tmp_path):
    found = rehearse("smoke", [*on_pictures(tmp_path, "qwen3_vl"), "policy.megatron_cfg.freeze_vision_tower=false"])
    assert any("transformers loaded the export" in line for line in found.proved)
    assert len(list(RunFolder(found.run_dir).images.folder.glob("*.png"))) > 1


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_twin_has_its_models_family_and_kinds_of_layer(architecture):
    model = describe_model(recipe(model=random_model(architecture)).policy)
    twin = describe_model(recipe(model=build_twin(model, 263)).policy)
    kinds, twin_kinds = ({*each.family.layers(each.config)} for each in (model, twin))
    assert (twin.family, twin_kinds) == (model.family, kinds)
    assert all(size % 2 == 0 for size in twin.split_limits.tensor_dimensions.values())


def test_each_kind_of_parallelism_in_use_is_exercised_at_size_two(tmp_path):
    sizes = [f"policy.megatron_cfg.{kind}_parallel_size=2" for kind in ("pipeline_model", "context", "tensor_model")]
    config = load_recipe("qwen3-30b-a3b", [*stand_ins("qwen3-30b-a3b", tmp_path), *sizes])
    layouts = step_layouts(config, layout_on_gpus(config, describe_model(config.policy)))
    assert [[kind.partition("_")[0] for kind in layout] for layout in layouts] == [
        ["tensor", "data", "expert"],
        ["pipeline", "context", "expert"],
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (reward("picky"), r"env.own raises on 1 of 30 rows of rows .*On rows:18: ValueError: not this one"),
        (f"env.own.tools={USER_CODE}:Counter", "the chat template leaves tools out"),
        ("policy.megatron_cfg.tensor_model_parallel_size=3", r"must divide the trainer's 8 ranks"),
        ("policy.max_total_sequence_length=128", r"rows.jsonl, line 30: the prompt is too long for the context of 128"),
        ("cluster.num_nodes=1", r"does not fit a10-24gb. Training needs about \d+"),
    ],
)
def test_a_fault_is_caught_by_name(rehearse, tmp_path, fault, message):
    rows = [{"question": "Say " * (50 if n == 29 else 1), "answer": str(n)} for n in range(30)]
    data = f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}"
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    overrides = [*stand_ins("qwen3-8b", tmp_path), data, f"policy.tokenizer.chat_template={json.dumps(template)}"]
    with pytest.raises(WinnowError, match=message):
        rehearse("qwen3-8b", [*overrides, "grpo.val_period=0", fault], "a10-24gb" if "num_nodes" in fault else None)


@pytest.mark.slow
def test_a_folder_that_cannot_be_written_is_caught_with_the_status_1(cli, tmp_path, monkeypatch):
    (tmp_path / "runs").touch()
    monkeypatch.setenv("WINNOW_HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = cli("rehearse", "smoke", "--json")
    assert done.status == 1 and f"Checkpoints cannot be written in {tmp_path}/runs" in done.json["error"]
