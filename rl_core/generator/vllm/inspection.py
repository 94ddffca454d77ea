"""Asks servers which weights they hold, and compares the answers with the trainer's checksums."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from rl_core.errors import RunFailed
from rl_core.generator.protocol import ChecksumKind, ChecksumRequest, Checksums, Sharding
from rl_core.generator.vllm.checksums import find_mismatches, read_sharding
from rl_core.generator.vllm.connection import ServerFault
from rl_core.generator.vllm.pool import Server, ServerPool
from rl_core.model.source import ModelSpec
from rl_core.vllm_plugin import EXTENSION_CLASS

_EXPERTS_ADVICE = (
    " Only experts differ. An attached server needs --moe-backend triton, because other backends rearrange them, and"
    " vllm_cfg.expert_parallel_size must be above 1 exactly if it has --enable-expert-parallel."
)

type Call = Callable[..., Awaitable[Any]]
"""Takes a server, a route, and maybe a body and a method. It returns the reply."""


@dataclass(frozen=True)
class ServerShape:
    workers: int
    """The number of GPUs. It is above the sharding's ranks if the server has pipeline stages."""
    sharding: Sharding
    kinds: tuple[ChecksumKind, ...] = ("sha256",)
    """The first kind decides. A second one takes its place once the two have agreed."""


class Inspector:
    def __init__(self, pool: ServerPool, model: ModelSpec, call: Call) -> None:
        self.pool = pool
        self.model = model
        self.shapes: dict[Server, ServerShape] = {}
        self._call = call
        self._whole_experts = pool.settings.expert_parallel_size > 1

    @property
    def wanted(self) -> ChecksumRequest:
        shapes = self.shapes.values()
        shardings = dict.fromkeys(shape.sharding for shape in shapes)
        kinds = dict.fromkeys(kind for shape in shapes for kind in shape.kinds)
        return ChecksumRequest(shardings=tuple(shardings), kinds=tuple(kinds))

    async def survey(self, server: Server) -> None:
        """Finds out how a server is laid out, which the recipe does not say of an attached one."""
        kinds: tuple[ChecksumKind, ...] = ("sha256",)
        if await self._has_extension(server):
            kinds += ("fingerprint",)
        report = await self._report(server, kinds[-1])
        sharding = read_sharding(report, whole_experts=self._whole_experts)
        workers = len({key.rpartition(":")[0] for key in report})
        self.shapes[server] = ServerShape(workers, sharding, kinds)

    async def check(self, server: Server, checksums: Checksums, version: int) -> None:
        """Compares checksums, because in bfloat16 a small update is lost in the noise of the logprobs."""
        shape = self.shapes[server]
        trusted, *unproven = shape.kinds
        wrong = await self._mismatches(server, trusted, checksums)
        label = await self._call(server, "/weight_info", method="GET")
        if label.get("weight_version") != self.pool.label_for(version):
            raise ServerFault(
                f"it reports the version {label.get('weight_version')}, not {self.pool.label_for(version)}"
            )
        if wrong:
            only_experts = all(".routed_experts." in name for name in wrong)
            raise RunFailed(
                f"Weight sync {version} failed: {_describe(server, wrong)}."
                + (_EXPERTS_ADVICE if only_experts and self.pool.settings.urls else "")
            )
        for kind in unproven:
            if disputed := await self._mismatches(server, kind, checksums):
                self.pool.fall_back("checksums", f"On the device, {_describe(server, disputed)}. SHA-256 agrees.")
            self.shapes[server] = replace(shape, kinds=(trusted if disputed else kind,))
        server.label = self.pool.label_for(version)

    async def _has_extension(self, server: Server) -> bool:
        """It does not simply try the extension: a call that fails leaves a server of several workers broken."""
        if server.process.has_extension is not None:
            return server.process.has_extension
        info = await self._call(server, "/server_info?config_format=json", method="GET")
        settings = info.get("vllm_config", {}).get("parallel_config", {})
        # Of several data-parallel engines, only the first would answer.
        is_one_engine = bool(settings.get("data_parallel_size") == 1)
        return is_one_engine and str(settings["worker_extension_cls"]).endswith(EXTENSION_CLASS)

    async def _mismatches(self, server: Server, kind: ChecksumKind, checksums: Checksums) -> list[str]:
        report = await self._report(server, kind)
        whole_experts = self._whole_experts
        return await asyncio.to_thread(find_mismatches, report, checksums, self.model, whole_experts=whole_experts)

    async def _report(self, server: Server, kind: ChecksumKind) -> dict[str, str]:
        if kind == "sha256":
            return dict((await self._call(server, "/weight_checker", {"action": "checksum"}))["checksums"])
        reply = await self._call(server, "/collective_rpc", {"method": "winnow_fingerprints"})
        return {key: checksum for worker in reply["results"] for key, checksum in worker.items()}


def _describe(server: Server, wrong: list[str]) -> str:
    return f"{server.connection.name} has other checksums than the trainer for {len(wrong)} tensors, such as {wrong[0]}"
