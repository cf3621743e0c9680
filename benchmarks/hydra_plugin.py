"""What our Hydra launcher adds to the start of an app that does not use it, beside Hydra's submitit launcher."""

import json
import statistics
import subprocess
import sys

ROUNDS = 15
SCAN = """
import json
from hydra.core.plugins import Plugins
print(json.dumps(Plugins.instance().get_stats().modules_import_time))
"""
"""Hydra times the import of each plugin's modules itself."""


def milliseconds(scan: dict[str, float], package: str) -> float:
    times = [seconds for module, seconds in scan.items() if module.startswith(f"hydra_plugins.{package}")]
    assert times, f"Hydra did not find {package}"
    return 1000 * sum(times)


def measure(rounds: int = ROUNDS) -> list[tuple[str, str, str]]:
    scans = [json.loads(subprocess.check_output([sys.executable, "-c", SCAN])) for _ in range(rounds)]
    ours = statistics.median(milliseconds(scan, "rankwise_launcher") for scan in scans)
    theirs = statistics.median(milliseconds(scan, "hydra_submitit_launcher") for scan in scans)
    return [("added to an app's start", f"{ours:.1f} ms, {ours / theirs:.2f} of submitit's launcher", "20 ms")]


if __name__ == "__main__":
    print(*measure(*map(int, sys.argv[1:]))[0], sep="  ")
