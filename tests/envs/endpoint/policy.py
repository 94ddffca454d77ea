"""A real endpoint in front of a generator that says what it is told to, and OpenAI's and Anthropic's real clients."""

import asyncio
import json
import ssl
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anthropic
import openai
import openai.lib.streaming.chat

from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import Conversation, Outcome, SamplingContext
from rl_core.envs.endpoint.server import Endpoint
from rl_core.generator.protocol import Completion, Generator

NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
"""Loading them would be most of a test's time."""


class Reciting(Generator):
    """Says the next of its texts, and the last for ever. It stops at the first stop token, or adds one."""

    def __init__(self, chat, texts):
        super().__init__()
        self.chat = chat
        self.texts = list(texts)
        self.requests = []
        self.asked = asyncio.Event()
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    async def _generate(self, request):
        self.requests.append(request)
        (ids,) = self.chat.encode([self.texts.pop(0) if len(self.texts) > 1 else self.texts[0]])
        self.asked.set()
        await self.may_answer.wait()
        ids.append(self.chat.tokenizer.eos_token_id)
        ids = ids[: 1 + next(place for place, token in enumerate(ids) if token in self.chat.stop_ids)]
        kept = ids[: request.max_tokens]
        return Completion(kept, [-0.5] * len(kept), "stop" if kept == ids else "length")

    async def load_folder(self, folder):
        pass


def conversation_with(chat, *texts, context=16384):
    sampler = SamplingContext(Reciting(chat, texts), chat, context, 4096, 0.7)
    return Conversation(sampler, Prompt("a", "task", "own", [], [], [], {}), seed=0)


def sample_of(conversation):
    return conversation.to_sample("a", "a", Outcome(1.0))


def assert_each_call_is_a_turn(conversation):
    """Each request that the generator got is the context of exactly one turn."""
    sample = sample_of(conversation)
    contexts = [tuple(sample.token_ids[turn.context_start : turn.start].tolist()) for turn in sample.turns]
    assert sorted(contexts) == sorted(request.prompt for request in conversation.sampler.generator.requests)


@asynccontextmanager
async def served(conversation):
    """Yields the variables that an agent would get."""
    async with Endpoint().serving() as endpoint, endpoint.expecting(conversation) as rollout:
        yield endpoint.variables(rollout)


def openai_client(variables, **options):
    http = openai.DefaultAsyncHttpxClient(verify=NO_CERTIFICATES)
    address = {"base_url": variables["OPENAI_BASE_URL"], "api_key": variables["OPENAI_API_KEY"]}
    return openai.AsyncOpenAI(**address, http_client=http, max_retries=0, **options)


def anthropic_client(variables):
    http = anthropic.DefaultAsyncHttpxClient(verify=NO_CERTIFICATES)
    address = {"base_url": variables["ANTHROPIC_BASE_URL"], "api_key": variables["ANTHROPIC_API_KEY"]}
    return anthropic.AsyncAnthropic(**address, http_client=http, max_retries=0)


@dataclass
class Said:
    reasoning: str
    answer: str
    calls: list
    """The name and the arguments of each."""


class ByCompletions:
    """Holds a conversation as the API's manual does. `ask` answers the last reply's calls, or else says `text`."""

    def __init__(self, variables, system, tools=(), stream=False):
        self.client = self.connect(variables)
        self.system = system
        self.tools = [tool["function"] for tool in tools]
        self.stream = stream
        self.history = []
        self.open_calls = []

    connect = staticmethod(openai_client)

    async def ask(self, text):
        self.history += self.results(text) if self.open_calls else [{"role": "user", "content": text}]
        return await self.call()

    def results(self, text):
        return [{"role": "tool", "tool_call_id": each, "content": text} for each in self.open_calls]

    async def call(self):
        request = {"model": "m", "messages": [{"role": "system", "content": self.system}, *self.history]}
        request["tools"] = [{"type": "function", "function": tool} for tool in self.tools]
        if self.stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            async for chunk in await self.client.chat.completions.create(**request, stream=True):
                state.handle_chunk(chunk)
            completion = state.get_final_completion()
        else:
            completion = await self.client.chat.completions.create(**request)
        message = completion.choices[0].message
        self.history.append(message)
        calls = message.tool_calls or []
        self.open_calls = [call.id for call in calls]
        parsed = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        return Said(getattr(message, "reasoning_content", ""), message.content or "", parsed)


class ByResponses(ByCompletions):
    def results(self, text):
        return [{"type": "function_call_output", "call_id": each, "output": text} for each in self.open_calls]

    async def call(self, **options):
        request = {"model": "m", "instructions": self.system, "input": self.history, **options}
        request["tools"] = [{"type": "function", **tool} for tool in self.tools]
        if self.stream:
            async with self.client.responses.stream(**request) as stream:
                self.response = await stream.get_final_response()
        else:
            self.response = await self.client.responses.create(**request)
        output = self.response.output
        self.history += output
        calls = [item for item in output if item.type == "function_call"]
        self.open_calls = [call.call_id for call in calls]
        reasoning = "".join(item.content[0].text for item in output if item.type == "reasoning")
        return Said(reasoning, self.response.output_text, [(call.name, json.loads(call.arguments)) for call in calls])


class ByStoredResponses(ByResponses):
    response = None

    async def call(self):
        said = await super().call(previous_response_id=self.response and self.response.id)
        self.history = []
        return said


class ByMessages(ByCompletions):
    connect = staticmethod(anthropic_client)

    def results(self, text):
        blocks = [{"type": "tool_result", "tool_use_id": each, "content": text} for each in self.open_calls]
        return [{"role": "user", "content": blocks}]

    async def call(self):
        request = {"model": "m", "system": self.system, "messages": self.history, "max_tokens": 2048}
        request["thinking"] = {"type": "enabled", "budget_tokens": 1024}
        request["tools"] = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in self.tools
        ]
        if self.stream:
            async with self.client.messages.stream(**request) as stream:
                message = await stream.get_final_message()
        else:
            message = await self.client.messages.create(**request)
        blocks = message.content
        self.history.append({"role": "assistant", "content": blocks})
        calls = [block for block in blocks if block.type == "tool_use"]
        self.open_calls = [call.id for call in calls]
        reasoning = "".join(block.thinking for block in blocks if block.type == "thinking")
        answer = "".join(block.text for block in blocks if block.type == "text")
        return Said(reasoning, answer, [(call.name, call.input) for call in calls])


CLIENTS = [ByCompletions, ByResponses, ByStoredResponses, ByMessages]
