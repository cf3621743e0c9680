"""Adapts Lightning, Hugging Face's Trainer and W&B to a run, with no change to the program. See docs/frameworks.md.

Lightning loads this file for everybody who has rankwise installed, so it imports nothing until a rank needs it.
"""

import os
import sys
from types import ModuleType

ENABLED_VARIABLE = "RANKWISE_FRAMEWORKS"


def install() -> None:
    """Arrange for the libraries that have no entry point to be adapted, if the program imports them."""
    if not _is_enabled():
        return
    from rankwise.supervisor.rank.imports import after_import

    after_import("transformers.trainer", _adapt_hugging_face)
    after_import("wandb", _adapt_wandb)


def lightning_callbacks() -> list[object]:
    """Return the callbacks for a Trainer of `lightning`. Its entry point calls this."""
    return _callbacks_for("lightning.pytorch")


def pytorch_lightning_callbacks() -> list[object]:
    """Return the callbacks for a Trainer of `pytorch_lightning`. Its entry point calls this."""
    return _callbacks_for("pytorch_lightning")


def _is_enabled() -> bool:
    return os.environ.get(ENABLED_VARIABLE) == "1"


def _callbacks_for(package: str) -> list[object]:
    if not _is_enabled():
        return []
    try:
        from rankwise.integrations.lightning import make_callback

        return [make_callback(package)]
    except Exception as error:
        print(f"rankwise: {package} runs without rankwise's additions: {error!r}", file=sys.stderr)
        return []


def _adapt_hugging_face(module: ModuleType) -> None:
    from rankwise.integrations.hugging_face import add_callback_to

    add_callback_to(module.Trainer)


def _adapt_wandb(module: ModuleType) -> None:
    from rankwise.integrations.wandb_runs import give_stable_ids

    give_stable_ids(module)
