import pytest
import yaml

from rl_core.config.base import flatten
from rl_core.config.loading import load_recipe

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
  model_name: Qwen/Qwen3-0.6B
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
logger: {wandb_enabled: true}
"""


@pytest.fixture
def convert(cli, tmp_path):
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
    assert done.status == 0 and "logger.wandb_enabled" in done.err
    assert done.out.index("num_prompts_per_step") < done.out.index("adv_estimator")  # as in the reference
    assert (grpo.overlong_filtering, grpo.seq_logprob_error_threshold) == (True, 1.5)
    assert not config.env.should_mask_flagged_samples and not grpo.adv_estimator.normalize_rewards
    assert (megatron.optimizer.lr, megatron.optimizer.adam_beta2, megatron.optimizer.weight_decay) == (3e-6, 0.95, 0.2)
    assert (config.policy.max_grad_norm, config.policy.train_global_batch_size) == (0.5, 8)
    assert (config.loss_fn.reference_policy_kl_penalty, config.checkpoint_metric) == (0.05, "validation/accuracy")


def test_the_optimizer_is_that_of_the_trainer_that_is_on(convert):
    done = convert("policy: {dtensor_cfg: {enabled: true}, megatron_cfg: {enabled: false}}", "--json")
    megatron = load_recipe(done.json["recipe"]).policy.megatron_cfg
    assert (megatron.optimizer.lr, megatron.optimizer.adam_beta1, megatron.tensor_model_parallel_size) == (1e-6, 0.8, 4)
    assert (megatron.scheduler.lr_warmup_iters, megatron.scheduler.lr_warmup_init) == (20, 1e-7)


@pytest.mark.parametrize(
    ("child", "key"),
    [
        ("policy: {dtensor_cfg: {enabled: true, lora_cfg: {enabled: true}}}", "policy.dtensor_cfg.lora_cfg"),
        ("policy: {megatron_cfg: {fp8_cfg: {enabled: true}}}", "policy.megatron_cfg.fp8_cfg"),
        ("policy: {megatron_cfg: {expert_tensor_parallel_size: 8}}", "policy.megatron_cfg.expert_tensor_parallel_size"),
        ("policy: {generation: {top_k: 1}}", "policy.generation.top_k"),
        ("policy: {model_name: mistralai/Mixtral-8x7B-v0.1}", "policy.model_name"),
        ("grpo: {adv_estimator: {name: gdpo}}", "grpo.adv_estimator.name"),
        ("grpo: {brand_new: 3}", "grpo.brand_new"),
        ("data: {train: {_delete: null, dataset_name: DeepScaler}}", "data.train.dataset_name"),
    ],
)
def test_what_would_change_training_is_unsupported(convert, child, key):
    done = convert(child, "--json")
    assert (done.status, done.json["unsupported"]) == (1, [key])


def test_no_key_vanishes(convert):
    result = convert("", "--json").json
    carried = flatten(load_recipe(result["recipe"]).model_dump())
    renamed = ("clip_grad", "start_weight_decay", "end_weight_decay", "data_path")
    lost = [key for key in flatten(yaml.safe_load(PARENT)) if key not in carried and key not in result["dropped"]]
    assert [key.rpartition(".")[2] for key in lost] == list(renamed)
