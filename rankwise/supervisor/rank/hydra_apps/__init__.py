"""What runs inside a rank for a program that uses Hydra. docs/hydra.md describes the three ways to do so."""

from types import ModuleType

from rankwise.supervisor.rank.imports import after_import


def install() -> None:
    """Arrange for `@hydra.main` to choose one output directory for the whole run, if the program imports Hydra."""
    after_import("hydra._internal.hydra", _adapt_hydra)


def _adapt_hydra(module: ModuleType) -> None:
    from rankwise.supervisor.rank.hydra_apps.output_dir import settle_before_each_start

    settle_before_each_start(module)
