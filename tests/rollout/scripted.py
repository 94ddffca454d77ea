"""A generator that says what it is told to, and the real rollout code around it."""

import json
from contextlib import closing, contextmanager

from rl_core.cluster.event_loop import EventLoop
from rl_core.envs.conversation import SamplingContext
from rl_core.generator.protocol import Completion, Generator
from rl_core.rollout.collector import Collector
from rl_core.run.preflight import preflight
from rl_core.system.machine import home


class Scripted(Generator):
    """`script` takes the prompt's text and the request, and gives text, or the ids themselves."""

    def __init__(self, chat, script):
        super().__init__()
        self.chat, self.script, self.requests, self.sampled = chat, script, [], {}

    async def _generate(self, request):
        self.requests.append(request)
        said = self.script(self.chat.tokenizer.decode(request.prompt), request)
        said = await said if hasattr(said, "__await__") else said
        ids = [*(self.chat.encode([said])[0] if isinstance(said, str) else said), self.chat.tokenizer.eos_token_id]
        kept = ids[: request.max_tokens]
        self.sampled[request.seed] = [*request.prompt, *kept]
        return Completion(kept, [-0.5] * len(kept), "stop" if kept == ids else "length")

    async def load_folder(self, folder):
        pass


def call(name, /, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Stage:
    def __init__(self, recipe, loop):
        self.recipe, self.loop = recipe, loop
        self.checked = preflight(recipe, loop, home() / "logs")
        self.chat = self.checked.plan.chat

    def play(self, script, context=None):
        """The first step's samples."""
        generation, context = self.recipe.policy.generation, context or self.checked.plan.model.context
        self.generator = Scripted(self.chat, script)
        sampler = SamplingContext(
            self.generator, self.chat, context, generation.max_new_tokens or context, generation.temperature
        )

        async def collect():
            environments, prompts = self.checked.environments.by_name, self.checked.prompts
            return await Collector(self.recipe, sampler, environments, prompts, step=0, position=0).collect(1)

        return self.loop.run(collect).samples

    def generated(self, sample):
        return [self.chat.tokenizer.decode(sample.token_ids[turn.start : turn.end]) for turn in sample.turns]

    def assert_tokens_are_as_sampled(self, sample):
        sampled = list(self.generator.sampled.values())
        assert all(sample.token_ids[: turn.end].tolist() in sampled for turn in sample.turns)
        assert len(sample.positions) == len(sample.generation_logprobs)


@contextmanager
def stage(recipe):
    with closing(EventLoop()) as loop:
        yield Stage(recipe, loop)
