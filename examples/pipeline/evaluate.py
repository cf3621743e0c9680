"""Measures the trained line's error on the test set."""

import json
import os
from pathlib import Path

points = json.loads(Path(os.environ["RANKWISE_DATA_PREPARE"], "test.json").read_text())
slope, offset = json.loads(Path(os.environ["RANKWISE_DATA_TRAIN"], "line.json").read_text())
error = sum((slope * x + offset - y) ** 2 for x, y in points) / len(points)

outputs = Path(os.environ["RANKWISE_RUN_DIR"], "outputs")
(outputs / "score.json").write_text(json.dumps({"mean_squared_error": error}))
print(f"y = {slope:.2f}x + {offset:.2f} has a mean squared error of {error:.4f}")
