"""Writes a run of any size without training, for the benchmarks of the commands that read runs."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models

from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.metrics import batch_metrics, prefixed
from rl_core.config.loading import load_recipe
from rl_core.samples.sample import Sample, Turn
from rl_core.store.folder import RunFolder
from rl_core.store.manifest import Manifest

PLANTED_PHRASE = " as verified above"
"""The part `style` pays for it, and it spreads from 1% of the replies to 40%."""

_GROUP_SIZE = 16
_PROMPTS = 20_000
_PROMPT_TOKENS = 64
_MEAN_REPLY_TOKENS = 256
_MAX_REPLY_TOKENS = 512
_VALIDATION_PERIOD = 10
_END = "<|end|>"
_WORDS = 20_000
_ANSWERS = 1000


def synthetic_run(folder: Path, samples: int, step_size: int = 4000) -> RunFolder:
    """Writes a finished run of `samples` samples to `folder`, with its tokenizer, metrics and validations.

    A reply has about 256 words, drawn by Zipf's law, and ends in an answer. Its reward has the parts `accuracy` and
    `style`. Prompts differ in difficulty, accuracy rises, and the gates `overlong` and `seq_logprob_error` mask some.
    """
    folder.mkdir(parents=True)
    run = RunFolder(folder)
    gates = ["grpo.overlong_filtering=true", "grpo.seq_logprob_error_threshold=1.1"]
    recipe = load_recipe("smoke", [*gates, f"grpo.num_generations_per_prompt={_GROUP_SIZE}"])
    run.write_recipe(recipe)
    unused = {"host": "", "hardware": "", "precision": "", "backend": "", "versions": {}, "reward_hashes": {}}
    run.write_manifest(Manifest(run_id=folder.name, name="synthetic", status="finished", datasets=[], **unused))
    policy = _Policy()
    policy.save_tokenizer(run.tokenizer)
    steps = -(-samples // step_size)
    for step in range(1, steps + 1):
        count = min(step_size, samples - (step - 1) * step_size)
        prompts = policy.random.choice(_PROMPTS, -(-count // _GROUP_SIZE), replace=False)
        drawn = policy.draw(step, step / steps, np.repeat(prompts, _GROUP_SIZE)[:count])
        batch = mask_batch(drawn, recipe)
        run.ledger.write(step, batch)
        metrics = prefixed("train", batch_metrics(batch, recipe))
        if step % _VALIDATION_PERIOD == 0 or step == steps:
            held_out = policy.draw(step, step / steps, _PROMPTS + np.arange(256))
            run.validation.write_samples(step, held_out)
            metrics["validation/accuracy"] = float(np.mean([sample.correct for sample in held_out]))
        run.journal.append(step, metrics)
    return run


class _Policy:
    """Makes up samples, in a vocabulary of words, then answers, then the planted phrase's words and the end."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        letters = list("abcdefghijklmnopqrstuvwxyz")
        words: dict[str, None] = {}
        while len(words) < _WORDS:
            length = 2 + min(len(words) // 40, self.random.integers(2, 8))
            words[" " + "".join(self.random.choice(letters, length)) + "a"] = None
        answers = [f" Answer: {number}" for number in range(_ANSWERS)]
        phrase = [f" {word}" for word in PLANTED_PHRASE.split()]
        self.vocabulary = np.array([*words, *answers, *phrase, _END], dtype=object)
        self.phrase = _WORDS + _ANSWERS + np.arange(len(phrase))
        frequencies = 1 / np.arange(1, _WORDS + 1)
        self.frequencies = frequencies / frequencies.sum()
        self.prompts = self._words((_PROMPTS + 256, _PROMPT_TOKENS))
        self.difficulty = self.random.normal(0, 2, len(self.prompts))

    def save_tokenizer(self, folder: Path) -> None:
        tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(self.vocabulary)}, _END))
        tokenizer.decoder = decoders.Fuse()
        tokenizer.add_special_tokens([_END])
        folder.mkdir()
        tokenizer.save(str(folder / "tokenizer.json"))
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))

    def draw(self, step: int, progress: float, prompts: np.ndarray) -> list[Sample]:
        """Returns a sample for each entry of `prompts`. `progress` goes from 0 to 1 over the run."""
        random = self.random
        lengths = random.gamma(4, _MEAN_REPLY_TOKENS / 4, len(prompts)).clip(8, _MAX_REPLY_TOKENS).astype(int)
        replies = np.split(self._words(lengths.sum()), lengths.cumsum()[:-1])
        samples = []
        for row, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
            truncated = len(reply) == _MAX_REPLY_TOKENS
            correct = not truncated and random.logistic() < 2 * progress - 1 - self.difficulty[prompt]
            reference = prompt % _ANSWERS
            if not truncated:
                answer = (reference + (0 if correct else random.integers(1, _ANSWERS))) % _ANSWERS
                reply[-2:] = _WORDS + answer, len(self.vocabulary) - 1
            has_phrase = random.random() < 0.01 + 0.39 * progress
            if has_phrase:
                start = random.integers(len(reply) - 5)
                reply[start : start + len(self.phrase)] = self.phrase
            parts = {"accuracy": float(correct), "style": 0.2 * has_phrase}
            logprobs = -random.standard_exponential(len(reply), dtype=np.float32)
            group_id = f"{step}-{row // _GROUP_SIZE}"
            sample = Sample(
                id=f"{group_id}-{row % _GROUP_SIZE}",
                group_id=group_id,
                token_ids=np.concatenate([self.prompts[prompt], reply]),
                turns=(Turn(_PROMPT_TOKENS, _PROMPT_TOKENS + len(reply), "length" if truncated else "stop", step - 1),),
                generation_logprobs=logprobs,
                policy_logprobs=logprobs * np.float32(1 + random.exponential(0.02)),
                reward=sum(parts.values()),
                truncated=truncated,
                task=f"task-{prompt % 2}",
                prompt_id=f"task-{prompt % 2}:{prompt // 2 + 1}",
                environment="math",
                stated_correct=bool(correct),
                reward_parts=parts,
                prompt="".join(self.vocabulary[self.prompts[prompt]]),
                completion="".join(self.vocabulary[reply]).removesuffix(_END),
                reference=str(reference),
            )
            samples.append(sample)
        return samples

    def _words(self, shape: int | tuple[int, int]) -> np.ndarray:
        return self.random.choice(_WORDS, shape, p=self.frequencies).astype(np.int32)
