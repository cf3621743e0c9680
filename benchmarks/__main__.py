"""`python -m benchmarks [NAME ...]` runs the benchmarks, and prints one table."""

import importlib
import shutil
import sys

from harness import why_no_testbed

from rankwise.diagnosis.render import columns
from rankwise.errors import nearest

LOCAL = (
    "launch",
    "hydra_plugin",
    "release",
    "watching",
    "native",
    "verdicts",
    "log_reading",
    "training",
    "checkpoints",
    "metrics",
    "masking",
    "slow_sources",
    "endurance",
    "trials",
)
ON_THE_TESTBED = ("staging", "outputs", "sweeps", "faults", "native_faults", "peers", "recovery", "chaos")


def main(names: list[str]) -> None:
    for name in names:
        if name not in LOCAL + ON_THE_TESTBED:
            sys.exit(f"There is no benchmark {name}. {nearest(name, LOCAL + ON_THE_TESTBED)}")
    if (not names or "staging" in names) and not why_no_testbed() and not shutil.which("rsync"):
        sys.exit("The staging benchmark compares with rsync, which is not installed.")
    rows = [["benchmark", "case", "measured", "target"]]
    try:
        for name in names or LOCAL + ON_THE_TESTBED:
            print(f"Running {name}...", file=sys.stderr, flush=True)
            if name in ON_THE_TESTBED and (reason := why_no_testbed()):
                rows.append([name, "not run", reason, ""])
            else:
                rows += [[name, *row] for row in importlib.import_module(f"benchmarks.{name}").measure()]
    finally:  # An error or Ctrl-C must not lose half an hour's figures.
        print(columns(rows))


main(sys.argv[1:])
