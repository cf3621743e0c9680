"""Makes noisy points on the line y = 3x + 1, and splits them into a training set and a test set."""

import argparse
import json
import os
import random
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--points", type=int, required=True)
count = parser.parse_args().points

random.seed(0)
xs = [random.uniform(-1, 1) for _ in range(count)]
points = [(x, 3 * x + 1 + random.gauss(0, 0.1)) for x in xs]
held_out = count // 5

outputs = Path(os.environ["RANKWISE_RUN_DIR"], "outputs")
(outputs / "test.json").write_text(json.dumps(points[:held_out]))
(outputs / "train.json").write_text(json.dumps(points[held_out:]))
print(f"{count - held_out} points to train on, and {held_out} to test on")
