"""Builds the model and the datasets from `_target_`, offering each what its signature asks for by name."""

import inspect
import os
import pkgutil
from collections.abc import Sized
from typing import Any

from torch import nn

from workflows.train.config import Component, Settings


def build_datasets(settings: Settings) -> tuple[Any, Any | None]:
    """The training set, and the held-out one if there is any."""
    data = settings.data
    root = {"root": os.environ["RANKWISE_DATA"]} if settings.staged else {}
    train = _build(data, **root, train=True, split="train")
    if isinstance(train, tuple) and len(train) == 2:
        train, held_out = train
    elif {"train", "split"} & (_parameters(data) - data.arguments.keys()):
        held_out = _build(data, **root, train=False, split="val")
    else:
        held_out = None
    if not isinstance(train, Sized) or not hasattr(train, "__getitem__"):
        raise TypeError(f"data._target_={data.target} gave a {type(train).__name__}. It needs __len__ and __getitem__.")
    if not len(train):
        raise ValueError(f"data._target_={data.target} has no samples to train on. Check its arguments and source.")
    return train, held_out or None


def build_model(settings: Settings, dataset: Any) -> nn.Module:
    facts: dict[str, Any] = {}
    if "input_shape" in _parameters(settings.model):
        facts["input_shape"] = tuple(dataset[0][0].shape)
    if hasattr(dataset, "num_classes"):
        facts["num_classes"] = dataset.num_classes
    elif isinstance(getattr(dataset, "classes", None), Sized):  # torchvision's datasets list their names
        facts["num_classes"] = len(dataset.classes)
    model = _build(settings.model, **facts)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model._target_={settings.model.target} gave a {type(model).__name__}, not an nn.Module.")
    return model


def _build(component: Component, **offered: Any) -> Any:
    wanted = {name: value for name, value in offered.items() if name in _parameters(component)}
    # Calling it ourselves keeps the user's own exception, which Hydra's instantiate would wrap in one of its own.
    return pkgutil.resolve_name(component.target)(**wanted | _instantiate_nested(component.arguments))


def _instantiate_nested(arguments: dict[str, Any]) -> dict[str, Any]:
    from hydra.utils import instantiate

    return dict(instantiate(arguments, _convert_="all")) if arguments else {}


def _parameters(component: Component) -> set[str]:
    return set(inspect.signature(pkgutil.resolve_name(component.target)).parameters)
