"""Two operations on a config that Hydra has composed."""

import copy
import re
from datetime import datetime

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
