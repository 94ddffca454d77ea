"""The first process of a run's pod: `python -m deployments.pod`. It gives a preempted run its whole grace period.

On SIGTERM, `prefect flow-run execute` reschedules the run at once and kills it within 30 seconds. So a process that
can save is warned directly, and it reschedules its run itself. Any other is left to Prefect.
"""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from rl_core.system.machine import PID_FILE_VARIABLE, python_module


def execute_flow_run() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        pid_file = Path(scratch, "pid")
        command = [*python_module("prefect"), "flow-run", "execute"]
        prefect = subprocess.Popen(command, env=os.environ | {PID_FILE_VARIABLE: str(pid_file)})

        def warn_of_preemption(*_: object) -> None:
            try:
                os.kill(int(pid_file.read_text()), signal.SIGUSR1)
            except (OSError, ValueError):
                prefect.terminate()

        signal.signal(signal.SIGTERM, warn_of_preemption)
        return prefect.wait()


if __name__ == "__main__":
    sys.exit(execute_flow_run())
