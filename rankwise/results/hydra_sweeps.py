"""Where a sweep lies within Hydra's sweep directory.

It has a hidden folder of its own there. A trial's run directory is not its output directory, since an app may write a
config.yaml or metrics.jsonl of its own, and Hydra lets several sweeps use one directory.
"""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from rankwise.errors import exists
from rankwise.results.files import read_record
from rankwise.results.layout import SweepDir
from rankwise.results.sweep import SweepRecord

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


def trial_that_wrote_to(output_dir: Path) -> Path | None:
    """Return the run directory of the last sweep's trial that has this output directory, or None if none has."""
    output_dir = Path(os.path.abspath(output_dir))
    with_sweeps = (parent for parent in output_dir.parents if os.path.exists(parent / FOLDER))
    for folder in filter(None, map(latest, with_sweeps)):
        record = read_record(SweepDir(folder).record, SweepRecord)
        for trial in record.trials if record else []:
            if trial.output_dir == str(output_dir):
                return folder / trial.dir
    return None


def _folders(hydra_dir: Path) -> Iterator[Path]:
    yield hydra_dir / FOLDER
    for number in itertools.count(2):
        yield hydra_dir / f"{FOLDER}-{number}"
