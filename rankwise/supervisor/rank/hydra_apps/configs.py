"""Operations on Hydra's configs and results, which the three ways to run a Hydra app share."""

import contextlib
import copy
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig, OmegaConf, flag_override

_NOW = re.compile(r"""\$\{\s*now\s*:\s*((['"]?)([^{}]*?)\2)\s*\}""")
"""`${now:PATTERN}`. Its groups are the argument as written, its quote, and the pattern."""


def fix_time(config: DictConfig, time: datetime) -> None:
    """Make `time` the value of each `${now:...}` in `config` that has none yet. Each rank would read its own clock."""
    values = OmegaConf.get_cache(config)["now"]
    for argument, _, pattern in _NOW.findall(str(OmegaConf.to_container(config))):
        if "\\" not in pattern:  # What an escape means is for OmegaConf to say.
            values.setdefault((argument,), time.strftime(pattern))


def without_hydra(config: DictConfig) -> DictConfig:
    """Return a copy of `config` as the app gets it."""
    own = copy.deepcopy(config)
    with flag_override(own, ["struct", "readonly"], False):
        del own["hydra"]
    return own


@contextlib.contextmanager
def as_current(config: DictConfig) -> Iterator[None]:
    """While the block runs, `${hydra:...}` refers to `config`, whose `hydra` section may be changed."""
    current = HydraConfig.instance()
    before = current.cfg
    current.set_config(config)
    OmegaConf.set_readonly(config.hydra, False)
    try:
        yield
    finally:
        current.cfg = before


def value_of(returned: JobReturn) -> Any:
    """Return the value of a function that Hydra has run, or raise its error."""
    if returned.status == JobStatus.FAILED:
        raise returned._return_value  # The public property would first print the overrides, with any secret.
    return returned.return_value
