"""Answers the calls of one rollout's agent, and records each as a turn in the context in which it was sampled."""

import asyncio
import secrets
from collections import Counter
from dataclasses import replace

from rl_core.chat.messages import Reply
from rl_core.chat.reasoning import split_reasoning, whole_content
from rl_core.config.secrets import Secrets, hide_known
from rl_core.envs.context import Context, ContextOverflow
from rl_core.envs.conversation import Conversation, derive_seed
from rl_core.envs.endpoint.history import History, digest
from rl_core.envs.endpoint.protocol import ChatRequest, Response
from rl_core.envs.protocol import RolloutFailed
from rl_core.errors import BadInput


class Refused(RolloutFailed):
    """The endpoint could not serve one of the agent's requests."""


class Rollout:
    """Holds what the endpoint knows about one running rollout."""

    def __init__(self, conversation: Conversation, credentials: Secrets | None = None) -> None:
        """The model never sees `credentials`, because the ledger keeps all that it sees."""
        self.conversation = conversation
        self._credentials = credentials or {}
        self.id = secrets.token_hex(8)
        self.key = secrets.token_hex(16)
        self.refusal: str | None = None
        """Why a request was refused. It fails only this sample."""
        self.fatal: Exception | None = None
        """An error of the generator. It fails the whole run."""
        self.overflowed = False
        """The latest request did not fit the context."""
        self._history = History()
        self._times_asked: Counter[bytes] = Counter()
        self._sampling: set[asyncio.Task[Response]] = set()
        self._undelivered: dict[bytes, asyncio.Task[Response]] = {}
        self._untrained: Rollout | None = None

    @property
    def untrained(self) -> "Rollout":
        """Takes the calls of a judge or a simulated user. They are answered, and belong to no sample."""
        if self._untrained is None:
            own = self.conversation
            self._untrained = Rollout(Conversation(own.sampler, own.prompt, derive_seed(own.seed, 0), own.affinity))
        return self._untrained

    async def respond(self, request: ChatRequest) -> Response:
        """Samples a reply. If the client hangs up meanwhile, the reply is kept for the repetition of its request."""
        messages = [each | {"content": hide_known(each["content"], self._credentials)} for each in request.messages]
        request = self._history.completed(replace(request, messages=messages))
        asked = digest(request.messages, request.tools)
        task = self._undelivered.pop(asked, None) or self._start(request, asked)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self._undelivered[asked] = task
            raise

    async def finish(self) -> None:
        """Waits for the replies that the agent has left behind, so that nothing is added to the sample later."""
        if self._untrained:
            await self._untrained.finish()
        await asyncio.gather(*self._sampling, return_exceptions=True)
        self.conversation.truncated |= self.overflowed

    def cancel(self) -> None:
        if self._untrained:
            self._untrained.cancel()
        for task in self._sampling:
            task.cancel()

    def check(self) -> None:
        """Raises what went wrong in the endpoint. The agent saw only an HTTP error, and may have hidden it."""
        if self._untrained:
            self._untrained.check()
        if self.fatal:
            raise self.fatal
        if self.refusal:
            raise Refused(self.refusal)

    def _start(self, request: ChatRequest, asked: bytes) -> asyncio.Task[Response]:
        try:
            context = self._context_for(request)
        except ContextOverflow:
            self.overflowed = True
            raise
        self.overflowed = False
        task = asyncio.create_task(self._sample(context, request, asked, self._seed(context, asked)))
        self._sampling.add(task)
        task.add_done_callback(self._sampling.discard)
        return task

    def _context_for(self, request: ChatRequest) -> Context:
        """Continues the context that a request extends. If another request has done that already, it branches."""
        extension = self._history.extension(request)
        if extension is None:
            context = Context.rendered(self.conversation.sampler, request.messages, request.tools)
        else:
            earlier = extension.response
            is_free = earlier.context.ends_with(earlier.number)
            context = earlier.context if is_free else earlier.context.branch(earlier.number)
            context.observe(extension.added)
        if not context.turns:
            self.conversation.contexts.append(context)
        return context

    def _seed(self, context: Context, asked: bytes) -> int:
        """A seed follows from the request, and not from the order in which parallel requests arrive."""
        conversation = self.conversation
        repeats = self._times_asked[asked]
        self._times_asked[asked] += 1
        prompt = conversation.prompt
        if not repeats and (context.token_ids, context.images) == (prompt.token_ids, prompt.images):
            return conversation.seed  # The generator can then sample a group's first replies together.
        return derive_seed(conversation.seed, int.from_bytes(asked), repeats)

    async def _sample(self, context: Context, request: ChatRequest, asked: bytes, seed: int) -> Response:
        conversation = self.conversation
        try:
            reply = await context.reply(seed, conversation.affinity, request.max_tokens, request.stops)
        except BadInput:
            raise
        except Exception as error:
            self.fatal = error
            raise
        conversation.truncated |= context.turns[-1].finish_reason == "length"
        response = _response(reply, request, context, f"{derive_seed(seed):016x}")
        self._history.add(request, asked, response)
        return response


def require_turns(conversation: Conversation, where: str) -> None:
    """Fails a rollout in which the policy has said nothing."""
    if conversation.turn_count:
        return
    if conversation.truncated:
        raise RolloutFailed("the agent's first request was already too long for the context")
    raise RolloutFailed(f"the agent made no request {where}")


def _response(reply: Reply, request: ChatRequest, context: Context, response_id: str) -> Response:
    """Describes the context's last turn."""
    content = whole_content(reply)
    stop = min((stop for stop in request.stops if stop in reply.text), key=reply.text.index, default=None)
    if stop:
        content, _, _ = content.partition(stop)
    reasoning, answer = split_reasoning(content)
    kept = reply.tool_calls if request.parallel_calls else reply.tool_calls[:1]  # vLLM also keeps only the first.
    calls = [replace(call, id=call.id or f"call_{response_id}_{index}") for index, call in enumerate(kept)]
    return Response(response_id, content, reasoning, answer, calls, stop, context, len(context.turns) - 1)
