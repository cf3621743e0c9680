"""Where a sweep lies within Hydra's sweep directory.

It has a hidden folder of its own there. A trial's run directory is not its output directory, since an app may write a
config.yaml or metrics.jsonl of its own, and Hydra lets several sweeps use one directory.
"""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from rankwise.errors import exists
from rankwise.results.layout import SweepDir

FOLDER = ".rankwise"
"""That of the first sweep. Later ones get .rankwise-2, .rankwise-3 and so on."""


@contextlib.contextmanager
def new_folder(hydra_dir: Path) -> Iterator[Path]:
    """Make a folder for a new sweep. If the block raises and leaves it empty, it is removed."""
    hydra_dir.mkdir(parents=True, exist_ok=True)
    for folder in _folders(hydra_dir):
        with contextlib.suppress(FileExistsError):  # Another sweep has it.
            folder.mkdir()
            break
    try:
        yield folder
    except BaseException:
        if not any(folder.iterdir()):
            folder.rmdir()
        raise


def latest(hydra_dir: Path) -> Path | None:
    """Return the sweep that last started a trial in `hydra_dir`, or None if it holds none."""
    sweeps = [folder for folder in hydra_dir.glob(f"{FOLDER}*") if exists(SweepDir(folder).record)]
    return max(sweeps, key=lambda folder: SweepDir(folder).record.stat().st_mtime_ns, default=None)


def _folders(hydra_dir: Path) -> Iterator[Path]:
    yield hydra_dir / FOLDER
    for number in itertools.count(2):
        yield hydra_dir / f"{FOLDER}-{number}"
