import pytest
import yaml

from rl_core import BadInput
from rl_core.config.base import flatten
from rl_core.config.loading import BUNDLED, load_recipe
from tests.random_models import random_model

OPTIMIZER = "policy.megatron_cfg.optimizer"
VLLM = "policy.generation.vllm_cfg"
PARENT = """
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 2
  normalize_rewards: false
  adv_estimator: {name: grpo, normalize_rewards: "${grpo.normalize_rewards}"}
  reward_scaling: {enabled: false, target_min: -1.0}
  val_batch_size: 16
loss_fn: {reference_policy_kl_penalty: 0.05, positive_example_nll_weight: 0.0}
policy:
  model_name: absent/Qwen3-0.6B
  train_global_batch_size: ${mul:${grpo.num_prompts_per_step}, ${grpo.num_generations_per_prompt}}
  generation: {top_p: 1.0, top_k: null}
  dtensor_cfg: {enabled: false, tensor_parallel_size: 4, lora_cfg: {enabled: false, dim: 8}}
  megatron_cfg:
    enabled: true
    apply_rope_fusion: true
    optimizer: {lr: 3e-6, adam_beta2: 0.95, clip_grad: 0.5}
    scheduler: {lr_warmup_iters: 7, start_weight_decay: 0.2, end_weight_decay: 0.2}
  optimizer: {name: torch.optim.AdamW, kwargs: {lr: 1e-6, betas: [0.8, 0.9], weight_decay: 0.1}}
  scheduler:
    - {name: torch.optim.lr_scheduler.LinearLR, kwargs: {start_factor: 0.1, end_factor: 1.0, total_iters: 20}}
    - {name: torch.optim.lr_scheduler.ConstantLR, kwargs: {factor: 1.0}}
    - {milestones: [20]}
data:
  train: {data_path: /rows.jsonl}
  default: {dataset_name: ResponseDataset, env_name: math}
checkpointing: {metric_name: "val:accuracy"}
logger: {swanlab_enabled: true}
"""


@pytest.fixture
def convert(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def convert(child, *flags):
        (tmp_path / "parent.yaml").write_text(PARENT)
        (tmp_path / "child.yaml").write_text(f"defaults: parent.yaml\n{child}\n")
        return cli("import-recipe", tmp_path / "child.yaml", *flags)

    return convert


def test_gates_loss_and_optimizer_carry_over_into_a_recipe_that_loads(convert, tmp_path):
    done = convert(
        "grpo: {overlong_filtering: true, seq_logprob_error_threshold: 1.5}\nenv: {should_mask_flagged_samples: false}"
    )
    (tmp_path / "out.yaml").write_text(done.out)
    config = load_recipe(str(tmp_path / "out.yaml"))
    grpo = config.grpo
    megatron = config.policy.megatron_cfg
    assert done.status == 0 and "logger.swanlab_enabled" in done.err
    assert done.out.index("num_prompts_per_step") < done.out.index("adv_estimator")  # as in the reference
    assert (grpo.overlong_filtering, grpo.seq_logprob_error_threshold) == (True, 1.5)
    assert not config.env.should_mask_flagged_samples and not grpo.adv_estimator.normalize_rewards
    assert (megatron.optimizer.lr, megatron.optimizer.adam_beta2, megatron.optimizer.weight_decay) == (3e-6, 0.95, 0.2)
    assert (config.policy.max_grad_norm, config.policy.train_global_batch_size) == (0.5, 8)
    assert (config.loss_fn.reference_policy_kl_penalty, config.checkpoint_metric) == (0.05, "validation/accuracy")


@pytest.mark.parametrize(("trainer", "warmup"), [("{}", 7), ("{megatron_cfg: {enabled: false}}", 20)])
def test_nemos_mathematics_is_written_out_and_its_schedule_counts_updates(convert, trainer, warmup):
    child = yaml.safe_dump({"policy": yaml.safe_load(trainer) | {"train_global_batch_size": 2}})
    written = flatten(yaml.safe_load(convert(child).out))
    assert written["policy.megatron_cfg.scheduler.lr_warmup_iters"] == 4 * warmup
    assert written["grpo.adv_estimator.std_of"] == "others"


def test_a_stored_run_keeps_the_warm_up_with_which_it_began(convert, tmp_path):
    convert("policy: {train_global_batch_size: 2}")
    stored = load_recipe(str(tmp_path / "child.yaml"), defaults={"data.rules_version": 1})
    assert stored.policy.megatron_cfg.scheduler.lr_warmup_iters == 7


def test_the_optimizer_is_that_of_the_trainer_that_is_on(convert):
    done = convert("policy: {dtensor_cfg: {enabled: true}, megatron_cfg: {enabled: false}}", "--json")
    megatron = load_recipe(done.json["recipe"]).policy.megatron_cfg
    assert (megatron.optimizer.lr, megatron.optimizer.adam_beta1, megatron.tensor_model_parallel_size) == (1e-6, 0.8, 4)
    assert (megatron.scheduler.lr_warmup_iters, megatron.scheduler.lr_warmup_init) == (20, 1e-7)


@pytest.mark.parametrize(
    ("child", "key"),
    [
        ("policy: {megatron_cfg: {peft: {enabled: true, dropout: 0.1}}}", "policy.megatron_cfg.peft.dropout"),
        ("policy: {megatron_cfg: {optimizer: {fp16: true}}}", f"{OPTIMIZER}.fp16"),
        ("policy: {generation: {vllm_cfg: {pipeline_parallel_size: 2}}}", f"{VLLM}.pipeline_parallel_size"),
        ("policy: {train_global_batch_size: 3}", "recipe"),
        ("env: {math: {math_verify_impl: other}}", "env.math.math_verify_impl"),
        ("cluster: {brand_new: false}", "cluster.brand_new"),
        ("policy: {megatron_cfg: {fp8_cfg: {enabled: true}}}", "policy.megatron_cfg.fp8_cfg"),
        ("policy: {megatron_cfg: {expert_tensor_parallel_size: 8}}", "policy.megatron_cfg.expert_tensor_parallel_size"),
        ("policy: {quant_cfg: NVFP4_MLP_WEIGHT_ONLY_CFG}", "policy.quant_cfg"),
        ("policy: {draft: {enabled: true}}", "policy.draft"),
        ("policy: {megatron_cfg: {mtp_num_layers: 2}}", "policy.megatron_cfg.mtp_num_layers"),
        ("policy: {generation: {top_k: 1}}", "policy.generation.top_k"),
        ("policy: {model_name: mistralai/Mixtral-8x7B-v0.1}", "policy.model_name"),
        ("grpo: {adv_estimator: {name: other}}", "grpo.adv_estimator.name"),
        ("grpo: {brand_new: 3}", "grpo.brand_new"),
        ("data: {train: {dataset_name: HelpSteer3}}", "data.train.dataset_name"),
    ],
)
def test_what_would_change_training_is_unsupported(convert, child, key):
    done = convert(child, "--json")
    assert (done.status, done.json["unsupported"]) == (1, [key])


def test_an_fp8_cache_carries_over_only_with_the_importance_correction(convert):
    cache = "policy: {generation: {vllm_cfg: {kv_cache_dtype: fp8}}}"
    result = convert(f"{cache}\nloss_fn: {{use_importance_sampling_correction: true}}", "--json").json
    assert result["unsupported"] == [] and load_recipe(result["recipe"]).policy.caches_in_fp8
    assert any("calibrate" in note for note in result["notes"])
    assert convert(cache, "--json").status == 1


def test_an_optimizer_on_the_host_stays_there(convert):
    child = "policy: {megatron_cfg: {optimizer: {optimizer_cpu_offload: true, optimizer_offload_fraction: 0.5}}}"
    result = convert(child, "--json").json
    assert load_recipe(result["recipe"]).policy.megatron_cfg.optimizer.optimizer_cpu_offload
    assert f"{OPTIMIZER}.optimizer_offload_fraction" in result["dropped"]


def test_no_key_vanishes(convert):
    result = convert("", "--json").json
    carried = flatten(load_recipe(result["recipe"]).model_dump())
    renamed = ("clip_grad", "start_weight_decay", "end_weight_decay", "data_path")
    lost = [key for key in flatten(yaml.safe_load(PARENT)) if key not in carried and key not in result["dropped"]]
    assert [key.rpartition(".")[2] for key in lost] == list(renamed)


DTENSOR = """
policy:
  megatron_cfg: {_override_: true, enabled: false}
  max_total_sequence_length: 256
  train_micro_batch_size: 4
  dtensor_cfg:
    enabled: true
    context_parallel_size: 2
    expert_parallel_size: 8
    lora_cfg: {enabled: true, dim: 4, alpha: 8, target_modules: [], match_all_linear: true, lora_A_init: xavier}
  router_replay: {enabled: true}
  generation: {backend: sglang, top_p: 0.9, top_k: 50, sglang_cfg: {tp_size: 2, dp_size: 1}}
env: {math: {math_verify_impl: dapo_math_verify}}
async_rl: {sampler: {name: windowed, max_staleness_versions: 3}, max_buffered_rollouts: 64}
data_plane: {enabled: true, backend: simple}
loss_fn: {use_importance_sampling_correction: true}
"""


def test_the_other_trainer_and_engine_lose_no_setting_that_matters(convert):
    result = convert(DTENSOR, "--json").json
    config = load_recipe(result["recipe"])
    policy = config.policy
    peft = policy.megatron_cfg.peft
    assert result["unsupported"] == [] and "data_plane.backend" in result["dropped"]
    assert list(policy.megatron_cfg.parallelism.settings.values()) == [4, 1, 8, 2]
    assert (peft.enabled, peft.dim, peft.alpha, peft.lora_A_init_method) == (True, 4, 8, "xavier")
    assert (policy.generation.top_p, policy.generation.top_k, policy.router_replay.enabled) == (0.9, 50, True)
    assert (policy.generation.backend, policy.generation.vllm_cfg.tensor_parallel_size) == ("vllm", 2)
    assert (policy.sequence_packing.train_mb_tokens, config.grpo.steps_ahead) == (1024, 3)
    assert config.env.math.functions == {"": "dapo_math"}


def test_a_variable_stays_a_reference_and_its_value_is_not_written(convert, monkeypatch):
    monkeypatch.setenv("ROOT", "/mounted")
    done = convert("data: {train: {data_path: '${oc.env:ROOT}/${oc.env:UNSET,a}.jsonl'}}", "--json")
    assert done.json["recipe"]["data"]["train"]["data_path"] == "${oc.env:ROOT}/${oc.env:UNSET,a}.jsonl"
    assert done.status == 0 and "/mounted" not in done.out


def test_a_prompt_file_comes_from_the_recipes_checkout_or_else_is_winnows_own(convert, tmp_path):
    child = "data: {train: {_override_: true, dataset_name: DeepScaler, prompt_file: examples/prompts/cot.txt}}"
    result = convert(child, "--json").json
    assert result["recipe"]["data"]["train"]["prompt_file"] == str(BUNDLED / "prompts/boxed.txt")
    assert result["unsupported"] == [] and "examples/prompts/cot.txt is not here" in result["notes"][0]
    (tmp_path / "prompts").mkdir()
    (tmp_path / "prompts/cot.txt").write_text("Think. {}")
    assert convert(child, "--json").json["recipe"]["data"]["train"]["prompt_file"] == f"{tmp_path}/prompts/cot.txt"


def test_the_architecture_and_the_layout_are_judged_by_the_config_and_not_by_the_name(convert, tmp_path):
    (tmp_path / "mixtral").symlink_to(random_model("qwen3"))
    assert convert(f"policy: {{model_name: {tmp_path}/mixtral}}").status == 0
    experts = f"policy: {{model_name: {tmp_path}/mixtral, megatron_cfg: {{expert_model_parallel_size: 2}}}}"
    assert "the model has no experts" in convert(experts).err
    (tmp_path / "config.json").write_text('{"model_type": "mixtral"}')
    assert convert(f"policy: {{model_name: {tmp_path}}}", "--json").json["unsupported"] == ["policy.model_name"]


def test_a_nemo_recipe_loads_directly_with_overrides_of_either_kind(convert, tmp_path):
    convert("policy: {megatron_cfg: {enabled: false}, dtensor_cfg: {enabled: true}}")
    file = str(tmp_path / "child.yaml")
    theirs = ["grpo.num_prompts_per_step=6", "policy.dtensor_cfg.tensor_parallel_size=2", "logger.wandb_enabled=false"]
    ours = [
        f"{OPTIMIZER}.lr=1e-3",
        "data.train.data_path=/mine.csv",
        "env.own.function=a.py:f",
        "data.train.env_name=own",
    ]
    config = load_recipe(file, [*theirs, *ours])
    megatron = config.policy.megatron_cfg
    assert (config.policy.train_global_batch_size, megatron.tensor_model_parallel_size) == (12, 2)
    assert (megatron.optimizer.lr, config.data.train[0].data_path, config.environments) == (1e-3, "/mine.csv", ["own"])
    assert "nearest Megatron layout" in next(config.warnings())
    with pytest.raises(BadInput, match=r"(?s)is a NeMo-RL recipe.*grpo.brand_new = 1"):
        load_recipe(file, ["+grpo.brand_new=1"])


def test_the_trackers_that_are_on_carry_over(convert, tmp_path):
    convert("logger: {wandb_enabled: true, wandb: {project: p, name: n}, tensorboard: {log_dir: unused}}")
    logger = load_recipe(str(tmp_path / "child.yaml")).logger
    assert (logger.wandb_enabled, logger.wandb.project, logger.wandb.name) == (True, "p", "n")
    assert not logger.tensorboard_enabled and logger.tensorboard.log_dir is None
    assert load_recipe(str(tmp_path / "child.yaml"), ["logger.tensorboard_enabled=true"]).logger.tensorboard_enabled


def test_a_nemo_recipe_trains_directly(train, convert, tmp_path):
    convert("policy: {model_name: 'builtin:tiny', generation: {max_new_tokens: 4}}")
    data = f"data.train.data_path={BUNDLED}/data/digits-train.csv"
    run = train(data, "grpo.max_num_steps=1", "checkpointing.enabled=false", recipe=str(tmp_path / "child.yaml"))
    assert run.journal.series()["train/samples/trained"] == {1: 8}


def test_a_recipe_of_winnows_with_misplaced_keys_is_not_taken_for_nemos(tmp_path):
    (tmp_path / "r.yaml").write_text("defaults: smoke\npolicy: {optimizer: {lr: 1, eps: 1}, logprob_batch_size: 1}\n")
    with pytest.raises(BadInput, match=r"unknown key policy\.optimizer"):
        load_recipe(str(tmp_path / "r.yaml"))


def test_nulls_keep_nemos_meaning_and_a_number_may_come_from_a_variable(convert, tmp_path, monkeypatch):
    child = """
grpo: {max_num_steps: '${oc.decode:${oc.env:STEPS,2}}'}
policy: {generation: {top_k: 50, val_top_k: null}, tokenizer: {chat_template: null}}
data: {train: {dataset_name: OpenMathInstruct-2, split_validation_size: null}}
"""
    assert convert(child, "--output", tmp_path / "out.yaml").status == 0
    monkeypatch.setenv("STEPS", "9")
    config = load_recipe(str(tmp_path / "out.yaml"))
    assert (config.grpo.max_num_steps, config.policy.generation.val_top_k, config.data.has_validation) == (9, 0, False)
    assert "message.content" in config.policy.tokenizer.chat_template


STORED = """
{objective}: {{max_num_steps: 6, val_batches: 3, val_global_batch_size: 4, val_micro_batch_size: 1{more}}}
checkpointing: {{metric_name: "{metric}", higher_is_better: false, checkpoint_dir: results}}
policy:
  model_name: absent/Qwen3-0.6B
  train_global_batch_size: 8
  dtensor_cfg: {{enabled: true}}
  scheduler: [{{name: torch.optim.lr_scheduler.LinearLR, kwargs: {{start_factor: 0.1, total_iters: 20}}}}]
data:
  train: {{data_path: /rows.jsonl}}
  validation: {{data_path: /held.jsonl}}
  default: {default}
"""
PAIRS = "{dataset_name: BinaryPreferenceDataset, prompt_key: context, chosen_key: chosen, rejected_key: rejected}"


@pytest.fixture
def convert_stored(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def convert_stored(objective, default, metric="val:val_loss", more=""):
        file = tmp_path / "stored.yaml"
        file.write_text(STORED.format(objective=objective, default=default, metric=metric, more=more))
        return cli("import-recipe", file, "--json").json

    return convert_stored


def test_an_sft_recipe_converts_and_its_warm_up_stays_in_steps(convert_stored, tmp_path):
    result = convert_stored("sft", "{dataset_name: openai_format, chat_key: turns, processor: sft_processor}")
    assert result["unsupported"] == []
    for config in (load_recipe(result["recipe"]), load_recipe(str(tmp_path / "stored.yaml"))):
        assert (config.sft.max_num_steps, config.sft.max_val_samples, config.samples_per_step) == (6, 12, 8)
        assert (config.checkpoint_metric, config.policy.megatron_cfg.scheduler.lr_warmup_iters) == (
            "validation/loss",
            20,
        )
        assert config.data.train[0].input_key == "turns"


def test_a_dpo_recipe_keeps_its_loss_and_puts_plain_text_in_the_chat_template(convert_stored):
    loss = ", reference_policy_kl_penalty: 0.2, sft_loss_weight: 0.5, preference_average_log_probs: true"
    loss += ', sft_average_log_probs: "${.preference_average_log_probs}"'
    result = convert_stored("dpo", PAIRS, "val:validation-default_loss", loss)
    config = load_recipe(result["recipe"])
    dpo = config.dpo
    assert (result["unsupported"], config.checkpoint_metric, config.samples_per_step) == ([], "validation/loss", 16)
    assert (dpo.reference_policy_kl_penalty, dpo.sft_loss_weight, dpo.sft_average_log_probs) == (0.2, 0.5, True)
    assert (config.data.train[0].input_key, config.data.train[0].apply_chat_template) == ("context", True)


@pytest.mark.parametrize(
    ("default", "more", "key"),
    [
        (PAIRS.replace("chosen_key: chosen", "chosen_key: better"), "", "data.default.chosen_key"),
        ("{dataset_name: PreferenceDataset}", "", "data.default.dataset_name"),
        (PAIRS, ", preference_loss: ipo", "dpo.preference_loss"),
    ],
)
def test_what_would_change_dpo_is_unsupported(convert_stored, default, more, key):
    assert convert_stored("dpo", default, more=more)["unsupported"] == [key]


@pytest.mark.parametrize(
    ("processor", "freezing", "is_frozen"),
    [
        ("vlm_hf_data_processor", "{}", False),
        ("vlm_hf_data_processor", "{freeze_vision_tower: true}", True),
        ("math_hf_data_processor", "{freeze_vision_tower: false}", False),
        ("math_hf_data_processor", "{}", True),
    ],
)
def test_the_vision_tower_trains_where_nemo_would_train_it(convert, processor, freezing, is_frozen):
    child = f"""
data: {{default: {{processor: {processor}}}}}
policy:
  megatron_cfg: {{enabled: false}}
  dtensor_cfg: {{enabled: true, automodel_kwargs: {{freeze_config: {freezing}}}}}
  generation: {{vllm_kwargs: {{mm_processor_kwargs: {{max_pixels: 4096}}}}}}
"""
    result = convert(child, "--json").json
    policy = load_recipe(result["recipe"]).policy
    assert (result["unsupported"], policy.megatron_cfg.freeze_vision_tower) == ([], is_frozen)
    assert (policy.processor_kwargs, policy.generation.vllm_kwargs) == ({"max_pixels": 4096}, {})
