"""The trainer's settings, and the checks that refuse bad ones before launch. No torch here."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from rankwise import schema
from rankwise.errors import Refused
from rankwise.schema import require_at_least

TRANSFORMER, CNN = "workflows.train.models.Transformer", "workflows.train.models.CNN"
TEXT, SYNTHETIC = "workflows.train.datasets.Text", "workflows.train.datasets.Synthetic"
FASHION_MNIST, CIFAR10 = "workflows.train.datasets.FashionMNIST", "workflows.train.datasets.CIFAR10"

_LONGEST_TIMEOUT_S = 2_000_000  # Its milliseconds still fit in 32 bits.
_NOT_ARGUMENTS = {"model": {"_target_"}, "data": {"_target_", "source", "checksum", "link"}}


@dataclass(frozen=True)
class Train:
    """The `train.*` keys."""

    steps: int
    seed: int
    batch_size: int
    accumulate: int
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    workers: int
    eval_every: int | None
    checkpoint_every: int | None
    keep_checkpoints: int
    collective_timeout_s: float | None = None
    background_checkpoints: bool = True

    def __post_init__(self) -> None:
        require_at_least(1, "train", steps=self.steps, batch_size=self.batch_size, accumulate=self.accumulate)
        require_at_least(1, "train", keep_checkpoints=self.keep_checkpoints)
        require_at_least(0, "train", seed=self.seed, workers=self.workers)
        require_at_least(0, "train", eval_every=self.eval_every, checkpoint_every=self.checkpoint_every)
        if self.collective_timeout_s is not None and not 1 <= self.collective_timeout_s <= _LONGEST_TIMEOUT_S:
            raise Refused(
                f"train.collective_timeout_s must be from 1 to {_LONGEST_TIMEOUT_S:,}, not "
                f"{self.collective_timeout_s:g}. Use null for torch's default."
            )
        if self.accumulate > self.batch_size:
            raise Refused(
                f"train.accumulate={self.accumulate} splits train.batch_size={self.batch_size} into parts of less "
                "than one sample. Lower the first or raise the second."
            )


@dataclass(frozen=True)
class Optim:
    """The `optim.*` keys."""

    lr: float
    weight_decay: float
    clip_norm: float | None
    schedule: Literal["cosine", "linear", "constant"]
    warmup_steps: int

    def __post_init__(self) -> None:
        require_at_least(0, "optim", lr=self.lr, weight_decay=self.weight_decay, warmup_steps=self.warmup_steps)
        if self.clip_norm is not None and not self.clip_norm > 0:
            raise Refused(f"optim.clip_norm must be above 0, not {self.clip_norm:g}. Use null to never clip.")

    def lr_at(self, step: int, steps: int) -> float:
        """Return the learning rate of a step from 1 to `steps`. The warm-up takes at most a fifth of them."""
        warmup = min(self.warmup_steps, steps // 5)
        if step <= warmup:
            return self.lr * step / warmup
        done = (step - warmup - 1) / (steps - warmup)
        share_of_peak = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return self.lr * share_of_peak[self.schedule]


@dataclass(frozen=True)
class Strategy:
    """The `strategy.*` keys."""

    name: Literal["ddp", "fsdp", "fsdp_flat"]
    activation_checkpointing: bool = False
    find_unused_parameters: bool = False


@dataclass(frozen=True)
class TransformerOptions:
    """The `model.*` keys of model=transformer."""

    width: int = 64
    layers: int = 2
    heads: int = 4
    dropout: float = 0.0

    def __post_init__(self) -> None:
        require_at_least(1, "model", width=self.width, layers=self.layers, heads=self.heads)
        _require_probability(self.dropout)
        if self.width % self.heads:
            raise Refused(f"model.width={self.width} must be a multiple of model.heads={self.heads}. Change either.")


@dataclass(frozen=True)
class CNNOptions:
    """The `model.*` keys of model=cnn."""

    width: int = 32
    hidden: int = 128
    dropout: float = 0.0

    def __post_init__(self) -> None:
        require_at_least(1, "model", width=self.width, hidden=self.hidden)
        _require_probability(self.dropout)


@dataclass(frozen=True)
class TextOptions:
    """The `data.*` keys of data=text."""

    context: int = 64

    def __post_init__(self) -> None:
        require_at_least(1, "data", context=self.context)


@dataclass(frozen=True)
class SyntheticOptions:
    """The `data.*` keys of data=synthetic."""

    samples: int = 4096
    val_samples: int = 256
    context: int = 32
    shape: list[int] | None = None
    classes: int = 10

    def __post_init__(self) -> None:
        require_at_least(1, "data", samples=self.samples, context=self.context, classes=self.classes)
        require_at_least(1, "data", shape=min(self.shape, default=0) if self.shape is not None else None)
        require_at_least(0, "data", val_samples=self.val_samples)


@dataclass(frozen=True)
class NoOptions:
    """The keys of a dataset that takes none but its source."""


_OPTIONS: dict[str, type] = {
    TRANSFORMER: TransformerOptions,
    CNN: CNNOptions,
    TEXT: TextOptions,
    SYNTHETIC: SyntheticOptions,
    FASHION_MNIST: NoOptions,
    CIFAR10: NoOptions,
}


@dataclass(frozen=True)
class Component:
    """A model or a dataset: what to call, and with what."""

    target: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Settings:
    """All that the trainer reads from the config."""

    train: Train
    optim: Optim
    strategy: Strategy
    model: Component
    data: Component
    staged: bool
    """Whether there is a data.source."""


def parse(config: dict[str, Any]) -> Settings:
    """Return the settings in a resolved config.

    Raises:
        Refused: If a key is unknown or out of range, or the model cannot read the data.
    """
    model, data = _component(config, "model"), _component(config, "data")
    if data.target == SYNTHETIC and model.target == CNN and data.arguments.get("shape") is None:
        data.arguments["shape"] = [1, 28, 28]
    staged = config["data"].get("source") is not None
    _check_pair(model, data)
    if data.target in (FASHION_MNIST, CIFAR10) and not staged:
        raise Refused(f"{_as_override(data)} needs its files. Add data.source=DIRECTORY, ARCHIVE or URL.")
    return Settings(
        train=schema.load(Train, config.get("train"), "train"),
        optim=schema.load(Optim, config.get("optim"), "optim"),
        strategy=schema.load(Strategy, config.get("strategy"), "strategy"),
        model=model,
        data=data,
        staged=staged,
    )


def validate(config: dict[str, Any], world_size: int) -> None:
    """Raise `Refused` unless the resolved `config` can train. Any world size can: a spare rank's work counts for 0."""
    parse(config)


def _component(config: dict[str, Any], key: str) -> Component:
    """Read the section `model` or `data`. The arguments of our own targets are checked, and a user's are not."""
    section = config.get(key)
    target = section.get("_target_") if isinstance(section, dict) else None
    if section is None or not isinstance(target, str) or "." not in target.strip("."):
        raise Refused(f"{key}._target_ must name a class or a function, such as my_module.MyClass, not {target!r}.")
    arguments = {name: value for name, value in section.items() if name not in _NOT_ARGUMENTS[key]}
    if target in _OPTIONS:
        options: Any = schema.load(_OPTIONS[target], arguments, key)
        arguments = {name: getattr(options, name) for name in arguments}
    return Component(target, arguments)


def _check_pair(model: Component, data: Component) -> None:
    """Refuse one of our models with one of our datasets that it cannot read."""
    if data.target not in _OPTIONS:
        return
    shape = data.arguments.get("shape")
    images = data.target in (FASHION_MNIST, CIFAR10) or shape is not None
    if model.target == TRANSFORMER and images:
        raise Refused(f"model=transformer reads bytes, and {_as_override(data)} holds images. Use model=cnn.")
    if model.target == CNN and not images:
        raise Refused(
            f"model=cnn reads images, and {_as_override(data)} holds bytes. "
            "Use model=transformer, or data=fashion_mnist, cifar10 or synthetic."
        )
    if model.target == CNN and shape is not None and len(shape) != 3:
        raise Refused(f"model=cnn needs data.shape=[channels,height,width], not {shape}.")


def _as_override(data: Component) -> str:
    """Return the override that selects one of our datasets."""
    names = {TEXT: "text", SYNTHETIC: "synthetic", FASHION_MNIST: "fashion_mnist", CIFAR10: "cifar10"}
    return f"data={names[data.target]}"


def _require_probability(dropout: float) -> None:
    if not 0 <= dropout < 1:
        raise Refused(f"model.dropout must be at least 0 and below 1, not {dropout:g}.")
