"""Model folders as people have them, made from a tiny real model."""

import json
import shutil

from safetensors.torch import load_file, save_file

from tests.random_models import random_model

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def copy_of_model(folder, architecture="llama"):
    return shutil.copytree(random_model(architecture), folder / "model")


def edit_json(file, **changes):
    """A change to None deletes the key."""
    settings = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in settings.items() if value is not None}))


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
