"""Holds the tokens that the model sees as one sequence, and the turns that it generates among them."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rl_core.chat.messages import Message, Reply, Tool, ToolCall
from rl_core.errors import BadInput
from rl_core.generator.protocol import Completion
from rl_core.samples.arrays import TokenArrays, append_turn, leading_entries
from rl_core.samples.images import PlacedImage, moved_images
from rl_core.samples.sample import Turn

if TYPE_CHECKING:
    from rl_core.envs.conversation import SamplingContext


class ContextOverflow(Exception):
    """There is no room for another token. The conversation is truncated, and can still be scored."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"{tokens:,} tokens leave no room in a context of {limit:,}")
        self.tokens = tokens
        self.limit = limit


class Context:
    """Grows token by token, and is never rendered again."""

    def __init__(
        self,
        sampler: "SamplingContext",
        token_ids: Sequence[int],
        messages: Sequence[Message],
        tools: Sequence[Tool],
        images: Sequence[PlacedImage] = (),
    ) -> None:
        self.sampler = sampler
        self.token_ids = list(token_ids)
        self.images = tuple(images)
        self.messages = list(messages)
        """The messages before the last reply, with a stand-in for each earlier reply."""
        self.tools = list(tools)
        self.prefill: list[int] = []
        """The start of the first reply, if the prompt supplies it. These tokens are not sampled, so not trained on."""
        self.turns: list[Turn] = []
        self.texts: list[str] = []
        """The sampled text of each turn."""
        self.logprobs: list[float] = []
        self.arrays: TokenArrays = {}
        self._known_inputs = 0
        self._calls: Sequence[ToolCall] = ()
        self._after_turns: list[tuple[int, Sequence[ToolCall]]] = []
        """For each turn, the number of messages before it and the calls that it made."""

    @classmethod
    def rendered(cls, sampler: "SamplingContext", messages: Sequence[Message], tools: Sequence[Tool]) -> "Context":
        """Returns the context that the chat template makes of these messages."""
        chat = sampler.chat
        if tools and chat.call_problem:
            raise BadInput(chat.call_problem)
        context = cls(sampler, [], messages, tools)
        text = chat.render(messages, tools)
        (ids,) = chat.encode([text])
        context._append(ids, chat.place_images(text, ids))
        return context

    def branch(self, turn: int) -> "Context":
        """Returns a new context that has this one's tokens to the end of a turn. There they are only input."""
        end = self.turns[turn].end
        message_count, calls = self._after_turns[turn]
        images = [image for image in self.images if image.end <= end]
        branch = Context(self.sampler, self.token_ids[:end], self.messages[:message_count], self.tools, images)
        branch.arrays = leading_entries(self.arrays, input_tokens=end - 1, generated_tokens=0)
        branch._known_inputs = end - 1
        branch._calls = calls
        return branch

    def ends_with(self, turn: int) -> bool:
        """Tells whether nothing has followed that turn yet."""
        return self.turns[turn].end == len(self.token_ids)

    def observe(self, messages: Sequence[Message]) -> None:
        """Adds what followed the last reply, such as tool output."""
        chat = self.sampler.chat
        ids = chat.tokens_between_replies(self.messages, self._calls, messages, self.tools, self.token_ids[-1])
        self._append(ids, chat.place_images("".join(message["content"] for message in messages), ids))
        self.messages += [chat.stand_in(self._calls), *messages]

    async def reply(self, seed: int, affinity: int, max_tokens: int | None = None, stops: Sequence[str] = ()) -> Reply:
        """Samples the model's next turn, and adds it. The turn ends with the token that completes one of `stops`."""
        sampler = self.sampler
        room = sampler.context - len(self.token_ids)
        limit = min(sampler.max_new_tokens, room, max_tokens or room)
        request = sampler.request(self.token_ids, limit, seed, affinity, self._known_inputs, self.images)
        completion = await sampler.generator.generate(request)
        if stops:
            completion = self._cut_at(stops, completion)
        prefill = [] if self.turns else self.prefill
        before_reply = request.prompt[: len(request.prompt) - len(prefill)]
        reply = sampler.chat.replies.parse(before_reply, [*prefill, *completion.token_ids], self.tools)
        self._add_turn(completion, reply)
        self.texts.append(sampler.chat.replies.decode(completion.token_ids) if prefill else reply.text)
        return reply

    def _cut_at(self, stops: Sequence[str], completion: Completion) -> Completion:
        ids = completion.token_ids

        def has_stopped(length: int) -> bool:
            text = self.sampler.chat.replies.decode(ids[:length])
            return any(stop in text for stop in stops)

        if not has_stopped(len(ids)):
            return completion
        length = bisect_left(range(len(ids)), True, key=has_stopped)
        new_inputs = len(self.token_ids) + length - 1 - self._known_inputs
        arrays = leading_entries(completion.arrays, input_tokens=new_inputs, generated_tokens=length)
        logprobs = completion.logprobs[:length]
        return replace(completion, token_ids=ids[:length], logprobs=logprobs, finish_reason="stop", arrays=arrays)

    def _add_turn(self, completion: Completion, reply: Reply) -> None:
        start = len(self.token_ids)
        self.token_ids += completion.token_ids
        self.logprobs += completion.logprobs
        self.arrays = append_turn(self.arrays, completion.arrays)
        turn = Turn(
            start=start,
            end=len(self.token_ids),
            finish_reason=completion.finish_reason,
            weight_version=completion.weight_version,
            invalid_tool_call=reply.invalid_tool_call,
            malformed_thinking=reply.malformed_thinking,
        )
        self.turns.append(turn)
        self._known_inputs = turn.end - 1
        self._calls = reply.tool_calls
        self._after_turns.append((len(self.messages), reply.tool_calls))

    def _append(self, ids: list[int], images: Sequence[PlacedImage]) -> None:
        length = len(self.token_ids) + len(ids)
        if length >= self.sampler.context:
            raise ContextOverflow(length, self.sampler.context)
        self.images += moved_images(images, len(self.token_ids))
        self.token_ids += ids
