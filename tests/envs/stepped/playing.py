import math

from tests.builders import recipe
from tests.rollout.scripted import stage
from tests.running import write_rows


def staged(folder, env, *overrides, rows=({"prompt": "Play", "level": "easy"},)):
    size = f"grpo={{num_prompts_per_step: {len(rows)}, num_generations_per_prompt: 3, max_rollout_turns: 4}}"
    return stage(recipe(f"data.train={write_rows(folder / 'rows.jsonl', rows)}", f"env.own={env}", size, *overrides))


def in_turn(*replies):
    return lambda text, request: replies[min(text.count("<|assistant|>"), len(replies)) - 1]


def text_of(scene, sample):
    return scene.chat.tokenizer.decode(sample.token_ids)


def has_failed(sample, cause):
    return math.isnan(sample.reward) and cause in sample.failure
