"""Calls a workflow's function with the config, and saves what rank 0's returns."""

import contextlib
import dataclasses
import enum
import json
import os
import reprlib
import sys
from collections.abc import Callable
from typing import Any

from omegaconf import OmegaConf

from rankwise.results import reserve
from rankwise.results.files import write_json
from rankwise.schema import literal, untag_keys
from rankwise.secrets import Secrets, map_text
from rankwise.supervisor.rank import link

LONGEST_PRINTED_RESULT = 2000


def call(function: Callable[[Any], Any], config: dict[str, Any]) -> None:
    """Call `function` with the job's config. On rank 0, write a result other than None to result.json."""
    # The config is resolved already: what still looks like an interpolation is the user's text.
    settings = OmegaConf.create(map_text(untag_keys(config), literal))
    OmegaConf.set_struct(settings, True)
    # The function may change the environment, so read it first.
    run = link.run_dir()
    files = link.rank_dir() if link.supervised_rank() == 0 else None
    result = function(settings)
    if result is None or run is None or files is None:
        return
    plain = map_text(_as_json(result), Secrets(os.environ, config).scrub)
    try:
        reserve.draw_on(run, lambda: write_json(files.result, plain))
    except OSError as error:  # The work is done, and must not be failed for want of room for its result.
        text = json.dumps(plain)[:LONGEST_PRINTED_RESULT]
        print(f"rankwise: the result could not be saved ({error.strerror}). It was: {text}", file=sys.stderr)


def _as_json(result: Any) -> Any:
    """Return the result as data that JSON can hold. NaN becomes text, and so does whatever has no better form."""
    try:
        return json.loads(json.dumps(result, default=_plain, skipkeys=True), parse_constant=str)
    except Exception:  # The work is done, and must not be failed for the form of its result.
        with contextlib.suppress(ValueError):  # Python refuses to print a number of over 4,300 digits.
            return reprlib.repr(result)
        return f"<{type(result).__name__}>"


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.tolist() if hasattr(value, "tolist") else str(value)
