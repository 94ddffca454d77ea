"""Sends a few of each step's rollouts from the ledger to MLflow, as traces."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rl_core.analysis.transcripts import Exchange, exchanges, rows_to_read
from rl_core.chat.replies import ReplyParser
from rl_core.chat.texts import stored_parser
from rl_core.config.secrets import scrub
from rl_core.reports.viewer import viewer_link
from rl_core.store.folder import RunFolder
from rl_core.store.journal import Entry, metric_name
from rl_core.store.ledger import gate_settings
from rl_core.store.manifest import MlflowLink
from rl_core.system.files import hash_json

if TYPE_CHECKING:
    from mlflow.entities import Span, TraceInfo
    from mlflow.tracing.client import TracingClient

_COLUMNS = ["step", "row", "task", "prompt_id", "token_ids", "turns", "reward", "reward_parts", "reward_info"]
_COLUMNS += ["correct", "fate", "reasons", "failure", "id", "images"]
_MAX_TEXT_CHARACTERS = 20_000
_MAX_PREVIEW_CHARACTERS = 500
_MAX_PARTS = 200
_MAX_IMAGES = 8
_PLAIN_WORDS = re.compile(r"[A-Za-z0-9]+((, |[ _:-])[A-Za-z0-9]+)*")
_SPAN_NANOSECONDS = 10**6  # The ledger has no times, so the spans' times only give their order.


@dataclass(frozen=True, eq=False)
class _Part:
    """What becomes one span."""

    name: str
    kind: str
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    inside: "_Part | None" = None
    """The part whose span holds this one's. None means the whole rollout."""
    images: tuple[str, ...] = ()


class Traces:
    def __init__(self, folder: RunFolder, uri: str) -> None:
        self._folder = folder
        self._uri = uri
        self._limit = folder.settings["logger"]["mlflow"].get("traces_per_step", 0)

    @cached_property
    def _client(self) -> "TracingClient":
        from mlflow.tracing.client import TracingClient  # `MlflowClient` would export to the global address.

        return TracingClient(self._uri)

    @cached_property
    def _parser(self) -> ReplyParser:
        return stored_parser(self._folder.tokenizer)

    def send(self, link: MlflowLink, entry: Entry) -> None:
        """Sends one step's traces. Their ids follow from the step and the row, so sending them again is safe."""
        if not self._limit or entry.step not in self._folder.ledger.steps():
            return
        from mlflow.entities import TraceInfo, TraceLocation, TraceState

        ledger = self._folder.ledger
        outcomes = ledger.table(entry.step, ["reasons", "reward", "fate"])
        rows = rows_to_read(outcomes, self._limit, entry.step)
        table = ledger.table(entry.step, _COLUMNS + [f"{gate}_value" for gate in gate_settings(outcomes)])
        spans = []
        for row in table.take(rows).to_pylist() if rows else []:
            trace_id = f"tr-{hash_json([link.run_id, entry.step, row['row']])[:32]}"
            turns = list(exchanges(row, self._parser))
            parts = [_whole_rollout(row, turns), *_turns_and_calls(turns)][:_MAX_PARTS]
            trace = TraceInfo(
                trace_id,
                TraceLocation.from_experiment_id(str(link.experiment_id)),
                request_time=int(entry.time * 1000),
                state=TraceState.ERROR if row["failure"] else TraceState.OK,
                request_preview=scrub(turns[0].seen)[-_MAX_PREVIEW_CHARACTERS:] if turns else None,
                response_preview=scrub(turns[-1].said)[:_MAX_PREVIEW_CHARACTERS] if turns else None,
                trace_metadata={"mlflow.sourceRun": str(link.run_id), "mlflow.trace_schema.version": "3"},
                tags=_tags(row) | {"mlflow.traceName": parts[0].name},
            )
            pictures = self._attach_images(self._client.start_trace(trace), parts)
            link_back = viewer_link(self._folder.manifest.run_id, entry.step, row["id"])
            spans += _spans(trace_id, parts, entry.time, row["failure"], pictures, link_back)
        if spans:
            self._log_spans(link, spans)

    def _log_spans(self, link: MlflowLink, spans: list["Span"]) -> None:
        from mlflow.store.tracking.rest_store import RestStore

        try:
            self._client.log_spans(str(link.experiment_id), spans)
        except NotImplementedError:
            # After one failed request for the server's version, MLflow would refuse all spans of this process.
            RestStore._get_server_version.cache_clear()
            raise

    def _attach_images(self, trace: "TraceInfo", parts: list[_Part]) -> dict[str, str]:
        """Uploads a sample's first images, and returns the address by which a span shows each."""
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
        from mlflow.tracing.attachments import Attachment
        from mlflow.tracing.utils.artifact_utils import get_artifact_uri_for_trace

        store = self._folder.images
        hashes = dict.fromkeys(name for part in parts for name in part.images if name in store)
        addresses = {}
        for name in list(hashes)[:_MAX_IMAGES]:
            image = Attachment.from_file(store.path(name))
            artifacts = get_artifact_repository(get_artifact_uri_for_trace(trace), tracking_uri=self._uri)
            artifacts.upload_attachment(image.id, image.content_bytes)
            addresses[name] = image.ref(trace.trace_id)
        return addresses


def _tags(row: dict[str, Any]) -> dict[str, str]:
    """Returns the tags by which a trace is found, such as `gate.overlong = masked`."""
    tags = {name: str(row[name])[:250] for name in ("step", "fate", "task", "correct")}
    tags["reward"] = f"{row['reward']:g}"
    return tags | {metric_name(f"gate.{gate}"): "masked" for gate in row["reasons"]}


def _whole_rollout(row: dict[str, Any], turns: list[Exchange]) -> _Part:
    verdict = f"masked by {', '.join(row['reasons'])}" if row["reasons"] else row["fate"]
    outputs = {
        "reply": turns[-1].said if turns else None,
        "fate": verdict,
        "failure": row["failure"],
        "reward": row["reward"],
        "reward_parts": row.get("reward_parts"),
        "reward_info": row.get("reward_info"),
        "gates": {name.removesuffix("_value"): value for name, value in row.items() if name.endswith("_value")},
    }
    inputs = {"prompt": turns[0].seen if turns else None, "prompt_id": row["prompt_id"]}
    name = f"step {row['step']}, row {row['row']}: {verdict}"
    known = {key: value for key, value in outputs.items() if value is not None}
    return _Part(name, "AGENT", inputs, known, images=turns[0].images if turns else ())


def _turns_and_calls(turns: list[Exchange]) -> Iterator[_Part]:
    """Yields each part after the one that holds it. Of several contexts, each is inside the turn that it follows."""
    is_branched = any(exchange.turn.context_start for exchange in turns)
    contexts: dict[int, _Part] = {}
    by_number: dict[int | None, _Part] = {}
    next_inputs = {exchange.node.follows: exchange.seen for exchange in turns}
    for exchange in turns:
        node = exchange.node
        turn = node.turn
        if is_branched and turn.context_start not in contexts:
            name = f"context {len(contexts) + 1}"
            contexts[turn.context_start] = _Part(name, "CHAIN", {}, {}, by_number.get(node.follows))
            yield contexts[turn.context_start]
        context = contexts.get(turn.context_start)
        outputs = {"text": exchange.said, "finish_reason": turn.finish_reason, "tokens": turn.end - turn.start}
        inputs = {"text": exchange.seen}
        by_number[node.number] = _Part(f"turn {node.number}", "LLM", inputs, outputs, context, exchange.images)
        yield by_number[node.number]
        answer = {"next_input": next_inputs[node.number]} if node.number in next_inputs else {}
        for call in exchange.tool_calls:
            yield _Part(call.name[:100], "TOOL", call.arguments, answer, context)


def _spans(
    trace_id: str, parts: list[_Part], time: float, failure: str | None, pictures: dict[str, str], link_back: str
) -> list["Span"]:
    """The first part is the root, and the others follow each other inside it."""
    from mlflow.entities import Span

    began = int(time * 1e9)
    numbers = {part: number for number, part in enumerate(parts)}
    parents = [numbers[part.inside] if part.inside else 0 for part in parts]
    ends = list(range(1, len(parts) + 1))
    for number in reversed(range(len(parts))):
        ends[parents[number]] = max(ends[parents[number]], ends[number])
    spans = []
    for number, part in enumerate(parts):
        is_root = number == 0
        shown = {f"image {name}": pictures[name] for name in part.images if name in pictures}
        link = {"viewer": f"[Read it in winnow view]({link_back})"} if is_root else {}
        attributes = {
            "mlflow.traceRequestId": trace_id,
            "mlflow.spanType": part.kind,
            "mlflow.spanInputs": _fields(part.inputs) | shown,
            "mlflow.spanOutputs": _fields(part.outputs) | link,
        }
        fields = {
            "trace_id": trace_id,
            "span_id": f"{number + 1:016x}",
            "parent_span_id": None if is_root else f"{parents[number] + 1:016x}",
            "name": part.name,
            "start_time_unix_nano": began + number * _SPAN_NANOSECONDS,
            "end_time_unix_nano": began + ends[number] * _SPAN_NANOSECONDS,
            "status": {"code": "ERROR" if is_root and failure else "OK"},
            "attributes": {key: json.dumps(value) for key, value in attributes.items()},
        }
        spans.append(Span.from_dict(fields))
    return spans


def _fields(values: dict[str, Any]) -> dict[str, Any]:
    """MLflow renders a field's text as Markdown, so any text that is more than plain words goes into a code block."""
    fields = dict(_presentable(values))
    for name, text in fields.items():
        if isinstance(text, str) and not _PLAIN_WORDS.fullmatch(text):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            fields[name] = f"{fence}\n{text}\n{fence}"
    return fields


def _presentable(value: Any) -> Any:
    """Hides credentials, cuts long texts in the middle, and writes NaN as text, because JSON has none."""
    if isinstance(value, dict):
        return {key: _presentable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_presentable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if not isinstance(value, str):
        return value
    text = scrub(value)
    excess = len(text) - _MAX_TEXT_CHARACTERS
    half = _MAX_TEXT_CHARACTERS // 2
    return text if excess <= 0 else f"{text[:half]}\n[{excess:,} more characters are in the ledger]\n{text[-half:]}"
