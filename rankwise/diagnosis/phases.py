"""Tells from a stack which phase of Lightning's or Hugging Face's loop a rank is in.

The user's own frame says little there: in every phase it is the line that calls `trainer.fit()`.
"""

import functools
import re
from collections.abc import Sequence

from rankwise.diagnosis.frames import is_users, place
from rankwise.results.frame import Frame

_FRAMEWORK = re.compile(r".*(?:^|/)(?:lightning|pytorch_lightning|lightning_fabric|transformers|accelerate)/(.*)\.py$")

# Each pattern is for "FILE:FUNCTION", with the file's path inside its package. A phase that has others inside it, as
# validation has forward passes, comes before them.
_PHASES = {
    "the saving of a checkpoint": r":(save_checkpoint|_save_checkpoint|save_model|save_state)$|/model_checkpoint:on_",
    "the loading of a checkpoint": r":(resume_start|_load_from_checkpoint|_load_best_model|load_state)$",
    "the sanity check": r":_run_sanity_check$",
    "evaluation": r"loops/evaluation_loop:|^trainer:(evaluate|evaluation_loop)$",
    "prediction": r"loops/prediction_loop:|^trainer:predict$",
    "the backward pass": r":(backward|manual_backward)$",
    "gradient clipping": r":(clip_gradients|clip_grad_norm_)$",
    "logging": r"logger_connector/|core/module:log$|^trainer:(log|_maybe_log_save_evaluate)$",
    "the forward pass": r":(training_step|compute_loss)$",
    "the optimizer step": r":optimizer_step$|^optimizer:step$",
    "the loading of a batch": r"loops/fetchers:|^data_loader:|^trainer:get_batch_samples$",
    "the start of a step": r":_broadcast_sigterm_tensor$",
    "the joining of the process group": r":(setup_environment|_setup_devices)$|^state:__init__$",
    "a callback or hook": r":(_call_callback_hooks|_call_lightning_module_hook|call_event)$",
    "the preparation of data": r":(prepare_data|setup_data|get_train_dataloader)$",
    "teardown": r":(_teardown|_call_teardown_hook)$",
    "the training loop": r"loops/fit_loop:run$|^trainer:_run_epoch$",
    "setup": r"trainer/trainer:_run$|^trainer:(__init__|_prepare_for_training)$",
}
_PATTERNS = [re.compile(pattern) for pattern in _PHASES.values()]
_NAMES = list(_PHASES)


def place_and_phase(frames: Sequence[Frame], root: str) -> str:
    """Return `frames.place` for a stack, followed by its phase if it has one."""
    line, during = place(frames, root), phase(frames)
    return f"{line}, during {during}" if during else line


def phase(frames: Sequence[Frame]) -> str | None:
    """Return the phase that a stack is in, such as "the backward pass", or None if it is in no framework's loop."""
    positions = [position for position in map(_position, frames) if position is not None]
    return _NAMES[min(positions)] if positions else None


@functools.lru_cache(maxsize=4096)
def _position(frame: Frame) -> int | None:
    """Return the place in `_PHASES` of the first phase that a frame shows."""
    found = None if is_users(frame) else _FRAMEWORK.match(frame.file)
    if found is None:
        return None
    name = f"{found[1]}:{frame.function}"
    return next((position for position, pattern in enumerate(_PATTERNS) if pattern.search(name)), None)
