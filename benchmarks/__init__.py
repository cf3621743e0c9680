"""Each module has a `measure()` that returns rows of (case, measured, target). docs/benchmarks.md has the figures."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))  # For the harness that starts jobs and the testbed.
