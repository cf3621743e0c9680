"""What a rank may call. docs/training-helpers.md shows each in a script. Importing this does not import torch."""

from rankwise.training.progress import log, step
from rankwise.training.stop import listen, should_stop

__all__ = ["listen", "log", "should_stop", "step"]
