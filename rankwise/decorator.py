"""`@rankwise.workflow`: makes a function of the config into a workflow."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn, overload

Function = Callable[[Any], Any]
Entry = Callable[..., Any]


@overload
def workflow(function: Function, /) -> Entry: ...
@overload
def workflow(
    *, config_path: str | None = None, config_name: str = "config", version_base: str | None = None
) -> Callable[[Function], Entry]: ...


def workflow(
    function: Function | None = None,
    /,
    *,
    config_path: str | None = None,
    config_name: str = "config",
    version_base: str | None = None,
) -> Any:
    """Give a function of the config every launcher, staging, sweeps and verdicts.

    Args:
        function: Called by each rank with the resolved config. What rank 0's call returns is stored in run.json.
        config_path: The config directory, relative to the function's file. By default `conf`, if there is one.
        config_name: The primary config, in that directory or in Hydra's ConfigStore.
        version_base: As for `@hydra.main`. With "1.1", `hydra.job.chdir` is on by default.

    Returns:
        An entry point. Called with no argument, it reads the command line as `@hydra.main` does, runs the job, and
        exits with its status. Each rank runs the same program, and there the same call runs the function. Called
        with a config, it just runs the function.
    """

    def decorate(function: Function) -> Entry:
        @functools.wraps(function)
        def entry(config: Any = None) -> Any:
            from rankwise.supervisor.rank import link

            if config is not None:
                return function(config)
            if link.config is None:
                _launch(function, config_path, config_name)
            _call_in_rank(function, link.config or {}, version_base)
            return None  # A console script passes this to sys.exit.

        return entry

    return decorate(function) if function else decorate


def _call_in_rank(function: Function, config: dict[str, Any], version_base: str | None) -> None:
    from rankwise.supervisor.rank.calling import call

    if "rankwise" not in config.get("hydra", {}):  # The job is of an earlier release, or of `workflows.run`.
        call(function, config)
        return
    from rankwise.supervisor.rank.hydra_apps.workflow import call_as_hydra

    call(lambda _plain: call_as_hydra(function, config, version_base), config)


def _launch(function: Function, config_path: str | None, config_name: str) -> NoReturn:
    """Run the command line in this process, which has the program's resolvers and ConfigStore entries."""
    import inspect

    from rankwise import entry
    from rankwise.config.workflow import Workflow

    spec = sys.modules["__main__"].__spec__
    command = ["-m", spec.name.removesuffix(".__main__")] if spec else [sys.argv[0]]
    source = os.path.abspath(inspect.getfile(inspect.unwrap(function)))
    folder = os.path.join(os.path.dirname(source), config_path or "conf")
    has_folder = bool(config_path) or os.path.isdir(folder)
    has_config = has_folder or config_name != "config" or _is_in_config_store(config_name)
    entry.main(
        Workflow(
            name=os.path.basename(command[-1]).removesuffix(".py"),
            program=" ".join(["python", *command]),
            about=inspect.getdoc(function) or "",
            command=command,
            decorated=True,
            config_dir=folder if has_folder else None,
            config_name=config_name if has_config else "bare",
        )
    )


def _is_in_config_store(config_name: str) -> bool:
    config_store = sys.modules.get("hydra.core.config_store")  # A program that has not imported it has stored nothing.
    return config_store is not None and f"{config_name}.yaml" in config_store.ConfigStore.instance().list("")
