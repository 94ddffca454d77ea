"""The bundle's entry point. `build.py` copies it to the top of the bundle, beside `source` and `packages`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info[:2] != (3, 12):
        print("The bundle's compiled packages need Python 3.12.", file=sys.stderr)
        sys.exit(2)
    bundle = Path(__file__).resolve().parent
    sys.path[:0] = [str(bundle / "source"), str(bundle / "packages")]

    from benchmarks.gpu_bundle.command import main

    sys.exit(main(commit=(bundle / "COMMIT").read_text().strip()))
