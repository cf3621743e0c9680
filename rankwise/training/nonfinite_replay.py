"""Finds where a step's NaN or Inf began: every rank replays its passes under the tracer, and the earliest is named."""

import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from rankwise.errors import Diagnosed
from rankwise.results.files import write_atomically
from rankwise.supervisor.rank import link
from rankwise.training import ranks, torch_compat
from rankwise.training.names import named_parameters
from rankwise.training.passes import Pass, Recorder
from rankwise.training.tensors import gradients, largest
from rankwise.training.tracer import Origin, Trace

_BATCH = "nonfinite-batch.pt"
_WAIT_FOR_OTHERS_S = 10.0
_AFTER_THE_TRACE = 1 << 62
"""The order of what the first pass showed and the replay did not: any rank's traced origin came before."""


@dataclass
class Reading:
    """What the guard saw of one step."""

    step: int
    loss: float | None
    grad_norm: float
    output_extremes: list[Tensor]


class _Moment(NamedTuple):
    """When in the step a rank's first non-finite value appeared. Between ranks, the lowest was first."""

    pass_index: int
    is_later_half: bool
    """For an origin, that it is in backward. Without one, that this rank's gradients are finite."""
    order: int


def diagnose_nonfinite_step(recorder: Recorder, history: list[Reading]) -> NoReturn:
    """Replay the step to find the first NaN or Inf, save the batches, then raise.

    No rank raises until the batches are saved, because the first error ends the job.

    Raises:
        Diagnosed: `nonfinite` on the ranks where it began, and an echo on the others.
    """
    step, passes = history[-1].step, recorder.passes
    # A loss, or a gradient that was spoilt after its all-reduce, may be non-finite on this rank alone.
    all_take_part = recorder.sharded or ranks.all_arrive("nonfinite", _WAIT_FOR_OTHERS_S)
    damaged = _with_nonfinite_gradients(recorder)
    origins = [_find_origin(recorder, record) for record in passes]  # All: under FSDP the other ranks need this one.
    index = next((index for index, origin in enumerate(origins) if origin), 0)
    origin = origins[index] if origins else None
    if origin:
        moment = _Moment(index, origin.direction == "backward", origin.order)
    else:
        moment = _Moment(_AFTER_THE_TRACE, not damaged, 0)
    own = (ranks.rank(), moment)
    moments = dict(ranks.gather(own) if all_take_part else [own])
    earliest = min(moments.values())
    culprits = [rank for rank in moments if moments[rank] == earliest]

    if ranks.rank() in culprits:
        summary, evidence = _describe(origin, step) if origin else _describe_untraced(damaged, step)
        if origin and len(passes) > 1:
            evidence.append(f"It was in pass {index + 1} of the step's {len(passes)}.")
        if origin and len(culprits) > 1:
            evidence.append(f"{len(culprits)} of {len(moments)} ranks fail at the same place by themselves.")
        evidence += _describe_history(history)
        if passes:
            evidence.append(_save_batch(passes[index], step))
        error = Diagnosed("nonfinite", summary, evidence)
    else:
        error = Diagnosed("echo", f"A non-finite value from rank {culprits[0]} reached this rank at step {step}")
    if all_take_part:
        ranks.barrier()
    raise error


def _with_nonfinite_gradients(recorder: Recorder) -> list[str]:
    """Return the names of the parameters whose gradient holds a NaN or Inf on this rank."""
    named = named_parameters(recorder.model)
    return [name for name, parameter in named if not math.isfinite(largest(gradients([parameter])))]


def _find_origin(recorder: Recorder, record: Pass) -> Origin | None:
    """Return where a pass went wrong on this rank by its own doing, if it did."""
    if not record.output_gradients and not record.losses:
        return None  # It took no part in the step.
    output = largest(record.output_extremes)
    loss = largest(record.losses)
    gradient = largest([kept.values for kept in record.output_gradients.values()])
    trace, caveat = _replay(recorder, record)

    if math.isfinite(loss) and math.isfinite(gradient):
        # An output may hold Inf or NaN on purpose, where the loss masks it out. Then only backward can tell.
        if trace.backward:
            return trace.forward if trace.forward and math.isnan(output) else trace.backward
        last = largest([kept.values for kept in record.first_layer_gradients.values()])
        if math.isfinite(last):
            return None
        if not all(kept.is_whole for kept in record.output_gradients.values()):
            caveat = "The module is not known: the output's gradient was too large to keep for an exact replay."
        return Origin("backward", "the model", last, caveat, _AFTER_THE_TRACE)
    if not math.isfinite(output):
        return trace.forward or Origin("forward", "the model", output, caveat, _AFTER_THE_TRACE)
    detail = f"The model's output was finite, at most {output:.3g} in size."
    if not math.isfinite(loss):
        return Origin("forward", "the loss function", loss, detail, _AFTER_THE_TRACE + 1)
    return Origin("backward", "the loss function", gradient, detail, 0)


def _replay(recorder: Recorder, record: Pass) -> tuple[Trace, str]:
    """Repeat a pass under the tracer. Return the trace, and what to say should it show no origin."""
    trace = Trace()
    try:
        with recorder.rewound(record), trace.watching(recorder.model):
            recorder.backward(record, recorder.forward(record))
    except Exception as error:  # Whatever the replay hits, the finding from the first pass stands.
        return trace, f"The replay failed, so the module is not known: {type(error).__name__}: {error}"
    return trace, "A replay of the same batch stayed finite: suspect the hardware, or state outside the model."


def _describe(origin: Origin, step: int) -> tuple[str, list[str]]:
    """Return the verdict's summary and evidence."""
    value = "NaN" if math.isnan(origin.value) else "Inf"
    evidence = [origin.detail]
    if origin.trail:
        what = "outputs" if origin.direction == "forward" else "gradients"
        path = ", ".join(f"{label.rpartition(' (')[0]} {size:.3g}" for label, size in origin.trail)
        evidence.append(f"Largest {what} on the way there: {path}")
    return f"{value} at step {step}, first in the {origin.direction} pass of {origin.place}", evidence


def _describe_untraced(damaged: list[str], step: int) -> tuple[str, list[str]]:
    """Return the verdict's summary and evidence where no origin was found."""
    evidence = [
        "No replay shows it, so every rank that holds it is named. Suspect a term of the loss that bypasses the "
        "model's output, code that changes the gradients, a sum that overflows, or the hardware."
    ]
    if not damaged:
        return f"The loss or a gradient is not finite at step {step}", evidence
    return f"NaN or Inf at step {step}, after the backward pass, in the gradient of {damaged[-1]}", evidence


def _describe_history(history: list[Reading]) -> list[str]:
    """Return a line on each quantity that is known for all the latest steps."""
    columns: dict[str, list[float | None]] = {
        "Loss": [reading.loss for reading in history],
        "Gradient norm": [reading.grad_norm for reading in history],
        "This rank's largest output": [largest(reading.output_extremes) for reading in history],
    }
    steps = f"steps {history[0].step}-{history[-1].step}" if len(history) > 1 else f"step {history[0].step}"
    return [
        f"{name} in {steps}: {', '.join(f'{value:.3g}' for value in values)}"
        for name, values in columns.items()
        if None not in values
    ]


def _save_batch(record: Pass, step: int) -> str:
    """Save a pass's inputs and notes, and return a sentence that says where, or why not."""
    run, rank_dir = link.run_dir(), link.process_dir()
    path = rank_dir.path / _BATCH if rank_dir else Path(f"rank-{ranks.rank()}-{_BATCH}").absolute()
    batch = {"step": step, "args": record.args, "kwargs": record.kwargs, **record.notes}
    try:
        # A copy, or a slice of a dataset that is held in one tensor would bring the whole of it along.
        batch = torch_compat.map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), batch)
        data = io.BytesIO()
        torch.save(batch, data)
        write_atomically(path, data.getvalue())
    except Exception as error:  # Pickling can raise anything, and the verdict on the NaN matters more.
        return f"The batch could not be saved: {error}"
    return f"The batch is saved in {path.relative_to(run.path) if run else path}"
