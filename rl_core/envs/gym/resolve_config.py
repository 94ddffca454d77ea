"""Resolves a Gym configuration with Gym's own parser, in Gym's interpreter: `python resolve_config.py`.

It reads the arguments of `resolve` as JSON on standard input, and prints the result as its last line.
"""

import json
import logging
import os
import sys
from typing import Any


def resolve(settings: dict[str, Any], roots: list[str]) -> dict[str, Any]:
    """Returns the configuration that Gym makes of `settings`, and the folders in which it looks for files.

    `settings` stand in for Gym's command line. `roots` are searched before Gym's own folders.
    """
    # A None here makes `import ray` fail.
    sys.modules["ray"] = None  # type: ignore[assignment]

    from nemo_gym import component_search_roots
    from nemo_gym.global_config import GlobalConfigDictParser, GlobalConfigDictParserConfig
    from omegaconf import DictConfig, OmegaConf

    class Parser(GlobalConfigDictParser):  # type: ignore[misc]
        def parse_global_config_dict_from_cli(self) -> DictConfig:
            return DictConfig(settings)

    # This comes after the imports, because importing Gym puts these folders first on `sys.path`.
    os.environ["NEMO_GYM_EXTRA_ROOTS"] = os.pathsep.join([*roots, os.environ.get("NEMO_GYM_EXTRA_ROOTS", "")])
    # Offline, the parser opens no socket and starts no exporter.
    config = Parser().parse(GlobalConfigDictParserConfig(offline=True, skip_load_from_dotenv=True))
    return {
        "config": OmegaConf.to_container(config, resolve=True),
        "roots": [str(root.absolute()) for root in component_search_roots()],
    }


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # Gym's advice about its launcher would bury an error.
    try:
        print(json.dumps(resolve(**json.load(sys.stdin))))
    except Exception as error:
        cause, _, _ = str(error).partition("Found global config dict yaml:")
        sys.exit(f"{type(error).__name__}: {cause}")
