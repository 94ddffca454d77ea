"""What torchrun starts on each GPU: `python -m rl_core.trainer.ranks.rank FOLDER HOST:PORT`.

A rank connects to the flow with the token in the folder, and runs the flow's commands until the connection closes.
"""

import os
import signal
import sys
import traceback
from dataclasses import asdict
from functools import partial
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

from rl_core.algorithm.updates import Denominators
from rl_core.errors import describe
from rl_core.generator.protocol import ChecksumRequest
from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.protocol import Broadcast, TrainerSpec
from rl_core.trainer.ranks import wire
from rl_core.trainer.ranks.saving import serve_saves
from rl_core.trainer.ranks.watched import start_watcher


def serve(folder: Path, address: str) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A rank is stopped with it, and may then be in native code.
    host, port = address.rsplit(":", 1)
    rank = int(os.environ["RANK"])
    connect = partial(Client, (host, int(port)), authkey=(folder / "token").read_bytes())
    with connect() as watchers_line:
        wire.send(watchers_line, watcher=rank)
        start_watcher(watchers_line)
    saving_line = connect()
    wire.send(saving_line, saver=rank)
    with connect() as flow:
        wire.send(flow, rank=rank)
        try:
            spec = TrainerSpec.model_validate_json((folder / "spec.json").read_text())
            trainer = MegatronTrainer(spec, torchrun=True, check=partial(wire.send, flow, progress=True))
            serve_saves(saving_line, trainer.save_snapshot)
            wire.send(flow, result=None)
            while command := _next_command(flow):
                output = folder / f"logprobs-{command['id']}-{rank}.safetensors"
                result = _dispatch(trainer, command, output)
                wire.send(flow, result=result)
        except Exception as error:
            traceback.print_exc()
            wire.send(flow, error=describe(error)[-4000:])
            _next_command(flow)  # If this rank ended now, its peers' errors and torchrun's could hide the cause.
            return 1
    trainer.close()
    return 0


def _next_command(flow: Connection) -> dict[str, Any] | None:
    """Waits for a command. Returns None once the flow has closed the connection."""
    try:
        return wire.receive(flow)
    except (EOFError, ConnectionError):
        return None


def _dispatch(trainer: MegatronTrainer, command: dict[str, Any], output: Path) -> Any:
    """Runs one command. Logprobs are written to `output`, and the result is then that file's path."""
    match command:
        case {"do": "info"}:
            return trainer.info().model_dump()
        case {"do": "score", "path": path, "reference": reference, "teacher": teacher}:
            sequences = wire.read_sequences(Path(path))
            wire.write_logprobs(output, trainer.score(sequences, reference=reference, teacher=teacher))
            return str(output)
        case {"do": "forward_backward", "path": path, "denominators": denominators}:
            update = wire.read_update(Path(path), Denominators(**denominators))
            wire.write_logprobs(output, trainer.forward_backward(update))
            return str(output)
        case {"do": "add_gradient", "path": path, "denominators": denominators, "is_first": is_first}:
            update = wire.read_update(Path(path), Denominators(**denominators))
            wire.write_logprobs(output, trainer.add_gradient(update, is_first=is_first))
            return str(output)
        case {"do": "finish_gradient", "factor": factor}:
            trainer.finish_gradient(factor)
        case {"do": "step"}:
            return asdict(trainer.step())
        case {"do": "publish", "path": path, "gradient": gradient, "unrounded": unrounded}:
            trainer.publish(Path(path), gradient=gradient, unrounded=unrounded)
        case {"do": "publish_for_vllm", "path": path}:
            trainer.publish_for_vllm(Path(path))
        case {"do": "publish_changes", "path": path, "from_base": from_base}:
            trainer.publish_changes(Path(path), from_base=from_base)
        case {"do": "checksums", "request": request}:
            return trainer.checksums(ChecksumRequest.model_validate(request))
        case {"do": "open_buckets", "bucket_bytes": bucket_bytes}:
            offer = trainer.open_buckets(bucket_bytes)
            return offer.model_dump() if os.environ["RANK"] == "0" else None
        case {"do": "fill_bucket", "number": number}:
            trainer.fill_bucket(number)
        case {"do": "publish_adapters", "path": path}:
            trainer.publish_adapters(Path(path))
        case {"do": "publish_untrained", "path": path}:
            trainer.publish_untrained(Path(path))
        case {"do": "describe_sender"}:
            sender = trainer.broadcaster.describe()
            return sender.model_dump() if sender else None
        case {"do": "broadcast", "path": path}:
            trainer.broadcast(Broadcast.model_validate_json(Path(path).read_text()))
        case {"do": "save", "path": path}:
            trainer.save(Path(path))
        case {"do": "snapshot"}:
            return trainer.snapshot()
        case {"do": "load", "path": path, "weights_only": weights_only}:
            trainer.load(Path(path), weights_only=weights_only)
        case {"do": "offload", "keep_weights": keep_weights, "keep_state": keep_state}:
            trainer.offload(keep_weights=keep_weights, keep_state=keep_state)
        case {"do": "try_packs", "pack_tokens": pack_tokens, "most_bytes": most_bytes}:
            trainer.try_packs(pack_tokens, most_bytes)
        case {"do": "restore"}:
            trainer.restore()
        case _:
            raise ValueError(f"unknown command {command}")
    return None


if __name__ == "__main__":
    sys.exit(serve(Path(sys.argv[1]), sys.argv[2]))
