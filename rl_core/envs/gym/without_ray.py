"""Runs one Gym server, in Gym's interpreter: `python without_ray.py ROOT ENTRYPOINT`.

Gym starts a Ray cluster for any server that does not opt out, whether or not it uses one. This script
prevents that, and a server that really calls Ray gets an error that says so.
"""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    root, entrypoint = map(Path, sys.argv[1:3])
    sys.argv[1:] = []
    sys.path[:0] = [str(root), str(root / entrypoint.parent)]
    # A None here makes `import ray` fail.
    sys.modules["ray"] = None  # type: ignore[assignment]

    from nemo_gym import server_utils

    server_utils.initialize_ray = lambda: None
    runpy.run_path(str(Path(__file__).with_name("token_check.py")))["install"]()  # Winnow is not installed here.
    try:
        runpy.run_path(str(root / entrypoint), run_name="__main__")
    except ModuleNotFoundError as error:
        missing_package = (error.name or "").split(".")[0]
        if missing_package != "ray":
            raise
        sys.exit("Error: this server needs Ray. Start it with Gym's launcher, and attach with env.nemo_gym.agents.")
