"""Small recipes, samples and real models for tests."""

import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer

from rl_core.algorithm.masking import mask_batch
from rl_core.config.loading import load_recipe
from rl_core.samples.sample import Sample, Turn
from rl_core.store.folder import RunFolder

NO_KL = "loss_fn.reference_policy_kl_penalty=0"
FP8_CACHE = ("policy.generation.vllm_cfg.kv_cache_dtype=fp8", "loss_fn.use_importance_sampling_correction=true")
FP8 = (
    "policy.precision=bfloat16",
    "policy.generation.vllm_cfg.precision=fp8",
    "loss_fn.use_importance_sampling_correction=true",
)


def recipe(*overrides, model="builtin:tiny"):
    """A recipe with nothing but defaults, in float32."""
    settings = {"policy": {"model_name": str(model), "precision": "float32"}, "data": {"train": "/unused.jsonl"}}
    return load_recipe(settings, overrides)


def smoke(*overrides):
    return load_recipe("smoke", overrides)


def sample(reward=0.0, group="a", prompt=(5, 6, 7), reply=(8, 9), gap=0.0, **facts):
    logprobs = np.full(len(reply), -1.0, dtype=np.float32)
    defaults = {
        "id": f"{group}-{reward}",
        "group_id": group,
        "token_ids": np.array([*prompt, *reply], dtype=np.int32),
        "turns": (Turn(len(prompt), len(prompt) + len(reply)),) if len(reply) else (),
        "generation_logprobs": logprobs - gap,
        "policy_logprobs": logprobs,
        "reward": reward,
    }
    return Sample(**defaults | facts)


def random_samples(seed=0, groups=3, size=4):
    """Unscored and ragged. In each group one sample has two turns, and two begin their reply alike."""
    random, samples = np.random.default_rng(seed), []
    for group in range(groups):
        prompt = random.integers(256, size=random.integers(3, 20)).tolist()
        for member in range(size):
            reply = random.integers(256, size=random.integers(5, 12) if member < 2 else random.integers(1, 12))
            reply[0] = 7 if member < 2 else reply[0]
            start, end = len(prompt), len(prompt) + len(reply)
            turns = (Turn(start, start + 2), Turn(start + 4, end)) if member == 0 else (Turn(start, end),)
            logprobs = random.normal(-5.6, 0.2, sum(turn.end - turn.start for turn in turns)).astype(np.float32)
            facts = {"turns": turns, "generation_logprobs": logprobs, "policy_logprobs": None}
            samples.append(sample(float(random.random()), f"g{group}", prompt, reply, id=f"{group}-{member}", **facts))
    return samples


def with_other_tokens(sample):
    ids = sample.token_ids.copy()
    ids[sample.positions] = 33
    return replace(sample, token_ids=ids)


def switch(gate, on):
    """The overrides that turn a gate on or off."""
    if gate.key is None:
        return []
    return [f"{gate.key}={(gate.default_threshold if on else 'null') if gate.default_threshold else on}"]


def trainer_spec(config, updates=10):
    from rl_core.trainer.protocol import TrainerSpec

    return TrainerSpec.of(config, updates)


def local_trainer(config):
    from rl_core.trainer.megatron import MegatronTrainer

    return closing(MegatronTrainer(trainer_spec(config)))


def hf_logprobs(model, token_ids, positions, temperature=1.0):
    """The plain way: one sequence, all logits."""
    import torch

    ids, positions = torch.tensor(np.asarray(token_ids), dtype=torch.long), torch.tensor(np.asarray(positions))
    logits = model(ids[None]).logits[0].float() / temperature
    return logits.log_softmax(-1)[positions - 1, ids[positions]]


HOSTILE = "<script>window.hit=1</script>[bold]x[/bold]\x1b[2J"


def with_samples(run, folder, samples):
    """A copy of a run whose ledger is one step of these samples. Text becomes a failed sample that says it."""
    copy = RunFolder(shutil.copytree(run.path, folder / "copy", ignore=shutil.ignore_patterns("ledger")))
    if isinstance(samples, str):
        ids = Tokenizer.from_file(str(run.tokenizer / "tokenizer.json")).encode(samples).ids
        samples = [sample(reply=ids, failure=samples)]
    copy.ledger.write(1, mask_batch(samples, recipe()))
    return copy
