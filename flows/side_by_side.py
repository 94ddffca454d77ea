"""Trains child runs side by side, on a deployment of the training flow."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import ObjectNotFound

from flows.children import ChildRun
from rl_core.config.secrets import scrub
from rl_core.errors import BadInput
from tasks.runtime.pools import cancel_flow_run, submit_run
from tasks.runtime.run import Attempt


class SideBySide:
    """A run that an earlier attempt submitted is waited for, and submitted again only if it ends unfinished."""

    def __init__(
        self,
        deployment: str,
        job_variables: Callable[[ChildRun], Mapping[str, Any] | None],
        begin_within_s: float = math.inf,
    ) -> None:
        self._deployment = deployment
        self._job_variables = job_variables
        self._begin_by = time.monotonic() + begin_within_s
        self._submitted: dict[str, str] = {}

    def advance(self, child: ChildRun) -> Attempt | None:
        try:
            flow_run = self._flow_run_of(child)
        except httpx.HTTPError:  # The runs go on while Prefect cannot be reached.
            return None
        if flow_run and flow_run.state and not flow_run.state.is_final():
            return self._end_if_overdue(child, flow_run)
        if finished := child.finished():
            return finished
        if child.trial not in self._submitted:
            return self._submit(child)
        state = flow_run.state if flow_run else None
        cause = f"Its flow run is {state.name}. {state.message}" if state else "Its flow run was deleted."
        return Attempt(child.folder(), scrub(cause))

    def cancel(self, child: ChildRun) -> None:
        if flow_run_id := self._flow_run_id(child):
            cancel_flow_run(flow_run_id)

    def _submit(self, child: ChildRun) -> Attempt | None:
        """Returns an outcome only if the run is refused."""
        try:
            variables = self._job_variables(child)
            flow_run_id = submit_run(self._deployment, child.parameters(), variables, flow_run_name=child.name)
        except BadInput as error:
            return Attempt(None, str(error))
        except httpx.TransportError:  # The next poll tries again.
            return None
        self._submitted[child.trial] = str(flow_run_id)
        child.on_submit(str(flow_run_id))
        return None

    def _end_if_overdue(self, child: ChildRun, flow_run: FlowRun) -> Attempt | None:
        """A run's time-out counts from when it has its GPUs."""
        if not child.timeout_s:
            return None
        folder = child.folder()
        if folder and flow_run.start_time:
            began = max(flow_run.start_time, folder.manifest.created)
            is_overdue = (datetime.now(UTC) - began).total_seconds() > child.timeout_s
            error = child.timed_out
        else:
            is_overdue = time.monotonic() > self._begin_by
            error = "It did not begin within the sum of the suite's time-outs. Its pool may have no worker."
        if not is_overdue:
            return None
        cancel_flow_run(flow_run.id)
        return Attempt(folder, error)

    def _flow_run_of(self, child: ChildRun) -> FlowRun | None:
        if flow_run_id := self._flow_run_id(child):
            with suppress(ObjectNotFound), get_client(sync_client=True) as client:
                return client.read_flow_run(flow_run_id)
        return None

    def _flow_run_id(self, child: ChildRun) -> UUID | None:
        flow_run_id = self._submitted.get(child.trial, child.flow_run_id)
        return UUID(flow_run_id) if flow_run_id else None
