"""Splits a workflow's command line into Hydra's flags, overrides, and the user's own command."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path

import rankwise
from rankwise.config import executables
from rankwise.config.workflow import Workflow
from rankwise.errors import Refused, exists, nearest

logger = logging.getLogger(__name__)

_FLAGS = {
    "-h": "--help",
    "-m": "--multirun",
    "-c": "--cfg",
    "-cd": "--config-dir",
    "-cn": "--config-name",
}


@dataclass
class Arguments:
    """A workflow's command line."""

    overrides: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    config_dirs: list[Path] = field(default_factory=list)
    """In the order in which they are searched."""
    config_name: str = ""
    help: bool = False
    multirun: bool = False
    show_config: bool = False


def built_in_configs() -> Path:
    """Return our conf/, which is inside the package in a wheel, and beside it in a checkout."""
    package = Path(rankwise.__file__).parent
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def parse(workflow: Workflow, words: list[str]) -> Arguments:
    """Return the parts of a command line, or raise `Refused`."""
    arguments = Arguments(config_name=workflow.config_name)
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if word == "--":
            arguments.command = rest
            break
        if word.startswith("-") and not _is_module(workflow, word, rest):
            _take_flag(arguments, word, rest)
        elif "=" in word or word.startswith("~"):
            arguments.overrides.append(word)
        else:  # torchrun swallows a "--" that directly follows the module's name.
            arguments.command = [word, *rest]
            break
    if arguments.command and not workflow.takes_command:
        raise Refused(f"{arguments.command[0]!r} is not KEY=VALUE. To run a script: python -m workflows.run -- SCRIPT")
    _warn_of_unread_args(arguments)
    if workflow.config_dir:
        arguments.config_dirs.append(Path(workflow.config_dir))
    arguments.config_dirs = search_path(arguments.config_dirs)
    return arguments


def _warn_of_unread_args(arguments: Arguments) -> None:
    """Warn if `args` are given to a shell that drops them, since every trial of a sweep would then be the same."""
    has_args = any(word.lstrip("+").startswith(("args.", "args=")) for word in arguments.overrides)
    if has_args and arguments.command and executables.ignores_arguments(arguments.command):
        logger.warning('The shell script never reads its arguments, so args has no effect. Pass them on with "$@".')


def redirected_input() -> str | None:
    """Return the file that this process was started with as `< FILE`, unless some of it has been read already."""
    path = os.path.realpath("/dev/stdin")
    return path if os.path.isfile(path) and os.lseek(0, 0, os.SEEK_CUR) == 0 else None


def search_path(own: list[Path]) -> list[Path]:
    """Return the config directories in the order they are searched: the user's `own`, the site's, and ours."""
    site = [Path(path) for path in os.environ.get("RANKWISE_CONFIG_DIR", "").split(os.pathsep) if path]
    folders = [path.expanduser().absolute() for path in (*own, *site, built_in_configs())]
    for path in folders:
        if not exists(path) or not path.is_dir():
            raise Refused(f"The config directory {path} does not exist. Check --config-dir and $RANKWISE_CONFIG_DIR.")
    return folders


def _is_module(workflow: Workflow, word: str, rest: list[str]) -> bool:
    """Return whether `word` begins a command that lost its "--", as in `-m my.module`, and is not Hydra's -m."""
    return workflow.takes_command and word == "-m" and bool(rest) and _looks_like_module(rest[0])


def _looks_like_module(word: str) -> bool:
    return all(part.isidentifier() for part in word.split(".")) and not word.endswith(".py")


def _take_flag(arguments: Arguments, word: str, rest: list[str]) -> None:
    flag, has_value, attached = word.partition("=")

    def value() -> str:
        if not has_value and not rest:
            raise Refused(f"{flag} needs a value.")
        return attached if has_value else rest.pop(0)

    match _FLAGS.get(flag, flag):
        case "--help":
            arguments.help = True
        case "--multirun":
            arguments.multirun = True
        case "--cfg":
            part = value()
            if part not in ("job", "all"):
                raise Refused(f"--cfg cannot be {part!r}. Use --cfg job.")
            arguments.show_config = True
        case "--resolve":  # The config is always shown resolved.
            pass
        case "--config-dir":
            arguments.config_dirs.append(Path(value()))
        case "--config-name":
            arguments.config_name = value()
        case _:
            choices = nearest(flag, _FLAGS.values())
            raise Refused(f"There is no flag {flag}. {choices} Settings are KEY=VALUE, and a script's flags follow --.")


def help_text(workflow: Workflow, arguments: Arguments) -> str:
    """Return what --help prints. It is made without Hydra, which is slow to import."""
    groups: dict[str, set[str]] = {}
    for folder in arguments.config_dirs:
        for path in folder.glob("*/*.yaml"):
            is_the_trainers = folder == built_in_configs() and path.parent.name not in ("cluster", "debug")
            if not is_the_trainers or workflow.config_name == "train":
                groups.setdefault(path.parent.name, set()).add(path.stem)
    listing = "\n".join(f"  {group + '=':<26}{', '.join(sorted(groups[group]))}" for group in sorted(groups))
    command = " -- SCRIPT|-m MODULE [ARGUMENT ...]" if workflow.takes_command else ""
    return f"""usage: {workflow.program} [FLAG ...] [KEY=VALUE ...]{command}

{workflow.about}

Groups:
{listing}

Common keys (--cfg job shows all):
  cluster.nodes             how many nodes; also .ranks_per_node, .gpus_per_node, .cpus_per_rank
  cluster.hosts             for cluster=mpi: [n1,n2], or use cluster.hostfile
  cluster.partition         for cluster=slurm; also .account, .time_min, .mem_gb, .sbatch, .setup
  data.source               a file, directory, archive or URL to stage; ranks find it in $RANKWISE_DATA
  run.dir                   where the results go (default: a new directory under results/)
  run.outputs               patterns of files to bring back from the nodes, such as ['*.pt']
  run.dry=true              print the sbatch script or mpirun command, and start nothing
  run.max_restarts          restarts after a failure (default 0)
  watch.hang_timeout_s      end the job after this long without progress (default 1800)

Flags:
  -m, --multirun            run one trial for each combination: optim.lr=1e-3,3e-3
  -c, --cfg job             print the config, and start nothing
  -cd, --config-dir DIR     look for groups in DIR first, like $RANKWISE_CONFIG_DIR
  -cn, --config-name NAME   start from NAME.yaml

Exit status: 0 if the job succeeded, 1 if it failed, 2 if it was refused before launch."""
