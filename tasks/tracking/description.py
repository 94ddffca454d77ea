"""Describes a run to MLflow: its parameters, its tags, its datasets and the model that it exported."""

import json
from collections.abc import Mapping
from itertools import batched
from typing import TYPE_CHECKING, Any

from rl_core.analysis.audit.finding import stored_audit
from rl_core.config.base import flatten
from rl_core.config.secrets import scrub
from rl_core.data.report import DatasetReport
from rl_core.reports.viewer import viewer_link
from rl_core.store.folder import RunFolder
from rl_core.store.journal import metric_name, short_enough
from rl_core.store.manifest import NESTING_TAG, Manifest
from rl_core.system.files import hash_json
from tasks.tracking.links import readable_link

if TYPE_CHECKING:
    from mlflow import MlflowClient

RUN_TAG = "winnow.run_id"
FOLDER_TAG = "winnow.run_dir"
HOST_TAG = "winnow.host"
HARDWARE_TAG = "winnow.hardware"
NAME_TAG = "mlflow.runName"
SENT_NAME_TAG = "winnow.run_name"
"""The name that Winnow last gave the run. Somebody may have renamed it in MLflow since."""
_DESCRIPTION_TAG = "mlflow.note.content"
_MANIFEST_TAGS = ("name", "precision", "backend", "parent", "model_commit", "tokenizer_commit", "project_commit")
_MODEL_METRICS = (
    "validation/accuracy",
    "validation/reward",
    "validation/loss",
    "train/reward",
    "train/masked_fraction",
)


def own_tags(folder: RunFolder, manifest: Manifest) -> dict[str, str]:
    """Returns Winnow's own tags for the run, without those that have no value."""
    tags = {FOLDER_TAG: str(folder.path), HOST_TAG: manifest.host, HARDWARE_TAG: manifest.hardware}
    tags |= {f"winnow.{key}": getattr(manifest, key) for key in _MANIFEST_TAGS}
    tags |= {"prefect.flow_run_id": manifest.prefect_run_id or "", "prefect.url": manifest.prefect_url or ""}
    tags |= {f"data_commit.{data.split}.{data.name}": data.revision or "" for data in manifest.datasets}
    tags |= {f"kernel.{name}": choice for name, choice in manifest.kernels.items()}
    tags |= {f"kernel_fallback.{name}": reason[:5000] for name, reason in manifest.kernel_fallbacks.items()}
    tags |= {f"version.{name}": version for name, version in manifest.versions.items()}
    tags |= {f"data_hash.{dataset.split}.{dataset.name}": dataset.content_hash for dataset in manifest.datasets}
    tags |= {f"reward_hash.{name}": digest for name, digest in manifest.reward_hashes.items()}
    tags |= {f"winnow.from.{key}": origin for key, origin in manifest.models_from.items()}
    if audit := stored_audit(folder):
        tags["winnow.findings"] = ",".join(audit.kinds) or "none"
    # MLflow shows a run under the one whose checkpoint or weights it began from.
    if ancestor := manifest.parent or manifest.models_from.get("policy.model_name", "").partition("@")[0]:
        link = readable_link(RunFolder(folder.path.with_name(ancestor)))
        tags[NESTING_TAG] = link.run_id or "" if link else ""
    return {metric_name(key): value for key, value in tags.items() if value}


def editable_tags(client: "MlflowClient", run_id: str) -> dict[str, str]:
    """Returns the tags behind the run's name and description, which people edit on its page."""
    tags = client.get_run(run_id).data.tags
    return {key: tags[key] for key in (NAME_TAG, SENT_NAME_TAG, _DESCRIPTION_TAG) if key in tags}


def log_name_and_description(client: "MlflowClient", run_id: str, manifest: Manifest) -> None:
    """Writes the description once, and the name only when a resume has changed it. So people's edits stay."""
    tags = editable_tags(client, run_id)
    if _DESCRIPTION_TAG not in tags:
        lines = [f"[The Prefect flow run]({manifest.prefect_url})"] if manifest.prefect_url else []
        lines.append(f"[The replies]({viewer_link(manifest.run_id)}), while `winnow view {manifest.run_id}` runs")
        client.set_tag(run_id, _DESCRIPTION_TAG, "\n\n".join(lines))
    if manifest.run_name and tags.get(SENT_NAME_TAG) != manifest.run_name:
        if SENT_NAME_TAG in tags:  # Without it, the name in MLflow may be an edit.
            client.update_run(run_id, name=manifest.run_name)
        client.set_tag(run_id, SENT_NAME_TAG, manifest.run_name)


def log_params_and_tags(client: "MlflowClient", run_id: str, settings: dict[str, Any], tags: Mapping[str, str]) -> None:
    """Sends the settings as parameters, and the tags.

    An MLflow parameter cannot change, so a setting that changed on resume becomes a `resumed_with.*` tag.
    """
    from mlflow.entities import Param, RunTag

    params = {metric_name(key): _param_text(value) for key, value in flatten(settings).items()}
    sent_params = client.get_run(run_id).data.params
    new_params = []
    run_tags = [RunTag(key, value) for key, value in tags.items()]
    for key, value in params.items():
        if key not in sent_params:
            new_params.append(Param(key, value))
        elif sent_params[key] != value:
            run_tags.append(RunTag(short_enough(f"resumed_with.{key}"), value))
    for param_batch in batched(new_params, 100):
        client.log_batch(run_id, params=param_batch)
    for tag_batch in batched(run_tags, 100):
        client.log_batch(run_id, tags=tag_batch)


def log_datasets(client: "MlflowClient", run_id: str, reports: list[DatasetReport]) -> None:
    """Sends the datasets as the run's inputs. MLflow keeps one copy of an input that is sent again."""
    from mlflow.entities import Dataset, DatasetInput, InputTag

    inputs = []
    for report in reports:
        dataset = Dataset(
            name=report.name[:500],
            digest=_digest(report),
            source_type="local",
            source=json.dumps({"uri": scrub(report.source)}),
            profile=json.dumps({"num_rows": report.rows}),
        )
        inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", report.split)]))
    client.log_inputs(run_id, inputs)


def _digest(report: DatasetReport) -> str:
    """MLflow keeps one dataset for each name and digest, and a held-out set has its training set's name and file."""
    return report.content_hash[:16] + hash_json([report.split, report.rows])[:16]


def log_model(client: "MlflowClient", run_id: str, folder: RunFolder) -> None:
    """Records the final weights as a logged model, with their last metrics. The weights stay in the run's folder.

    A run that is made longer gets a further model. Each call below is skipped if an earlier attempt has made it.
    """
    from mlflow.entities import LoggedModelOutput, Metric

    entries, _ = folder.journal.read()
    last = entries[-1]
    run = client.get_run(run_id)
    name = f"{folder.path.name}-step-{last.step}"
    found = client.search_logged_models([run.info.experiment_id], f"name = '{name}' AND source_run_id = '{run_id}'")
    if found:
        model = found[0]
    else:
        tags = {"winnow.path": str(folder.final), HOST_TAG: folder.manifest.host}
        params = {"base_model": folder.settings["policy"]["model_name"], "step": str(last.step)}
        model = client.create_logged_model(run.info.experiment_id, name, run_id, tags, params, "causal-lm")
    if not (run.outputs and any(output.model_id == model.model_id for output in run.outputs.model_outputs)):
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, last.step)])
    metrics = [
        Metric(key, last.metrics[key], int(last.time * 1000), last.step, model_id=model.model_id)
        for key in _MODEL_METRICS
        if key in last.metrics
    ]
    client.log_batch(run_id, metrics=metrics)
    client.finalize_logged_model(model.model_id, "READY")


def _param_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text[:6000]
