"""The Hydra launcher plugin, with apps that know nothing of rankwise."""

import signal
import sys

import pytest
from harness import Run, text_of, wait_for

APP = """
import dataclasses, importlib, json, logging, os, pathlib, time
import hydra, resolvers
from hydra.core.config_store import ConfigStore
from hydra.experimental.callback import Callback

@dataclasses.dataclass
class Config:
    lr: float = 0.1
    doubled: float = "${double:${lr}}"
    out: str = "${hydra:runtime.output_dir}"
    started: str = "${now:%S.%f}"
    ranks: int = "${hydra:launcher.tasks_per_node}"
    model: dict = dataclasses.field(default_factory=lambda: {"_target_": "__main__.Model"})
    fault: str = "none"

class Model:
    pass

class Say(Callback):
    def on_job_start(self, **_): print("job starts")
    def on_multirun_end(self, **_): print("sweep ends")

ConfigStore.instance().store("schema", Config)

@hydra.main(version_base="1.3", config_path=".", config_name="app")
def main(config):
    importlib.import_module("resolvers")
    rank, attempt = os.environ["RANK"], os.environ["RANKWISE_ATTEMPT"]
    logging.info("rank %s", rank)
    seen = [config.doubled, config.out, config.ranks, type(hydra.utils.instantiate(config.model)).__name__]
    pathlib.Path(f"rank{rank}-{attempt}.json").write_text(json.dumps([*seen, os.listdir("."), config.started]))
    pathlib.Path("config.yaml").write_text("the app's own")
    if config.fault == "wait":
        print("waiting", flush=True)
        time.sleep(600)
    if rank == "1" and (config.fault == "raise" or (config.fault, attempt) == ("once", "1")):
        raise KeyError(f"no {config.lr}")
    if rank == "1" and config.fault == "crash":
        os.abort()
    if config.fault == "submitit":
        import submitit
        return submitit.JobEnvironment().num_tasks
    return (row for row in ()) if config.fault == "unpicklable" else config.lr

if __name__ == "__main__":
    main()
"""
CONFIG = """
defaults: [schema, _self_, override hydra/launcher: rankwise_local]
hydra:
  sweep: {dir: sweep}
  job: {chdir: true}
  callbacks: {say: {_target_: __main__.Say}}
"""
TWO = "hydra.launcher.tasks_per_node=2"
OURS = "+hydra.launcher.rankwise"


def write_app(machine):
    machine.script(APP, "app.py")
    machine.script(CONFIG, "app.yaml")
    machine.script(
        "import omegaconf\nomegaconf.OmegaConf.register_new_resolver('double', lambda x: 2 * x)", "resolvers.py"
    )


def sweep(machine, *words):
    write_app(machine)
    done = machine.command("python", "app.py", "-m", *words)
    print(done.stdout, done.stderr)  # pytest shows it if the test fails.
    return Run(machine.folder / "sweep/.rankwise", done.returncode, done.stdout + done.stderr)


def test_the_app_keeps_hydras_features_and_its_own_files(local):
    run = sweep(local, TWO, "lr=0.5", "hydra.sweep.subdir=${hydra.job.override_dirname}/${now:%f}")
    (output,) = local.folder.glob("sweep/lr=0.5/*")
    first, second = (Run(output).json(f"rank{rank}-1.json") for rank in "01")
    assert first[:4] == [1.0, str(output), 2, "Model"] and first[-1] == second[-1]
    assert text_of(output / "config.yaml") == "the app's own" and "rank 1" in text_of(output / "app.log")
    assert "job starts" in Run(run.dir / "0").log(1) and "sweep ends" in run.output
    assert run.status == 0 and Run(run.dir / "0").record["result"] == 0.5


def test_a_failure_on_any_rank_fails_its_trial_and_all_are_shown(local):
    run = sweep(local, TWO, "fault=raise,none,crash")
    assert run.status == 1 and "Traceback" not in run.output
    assert [Run(run.dir / trial).blame[:2] for trial in "012"] == [
        ("python_exception", [1]),
        ("none", []),
        ("native_crash", [1]),
    ]
    assert "exception in trial 0" in run.output and "native_crash in trial 2" in run.output
    assert Run(run.dir / "0").verdict["place"].startswith("app.py:")
    assert "2 of 3 trials failed" in local.rankwise("diagnose", "sweep").stdout
    assert "native_crash on rank 1" in local.rankwise("diagnose", "sweep/2").stdout


def test_an_app_that_does_not_use_the_launcher_imports_nothing_of_rankwise(local):
    local.script("import hydra, sys\nhydra.main(version_base=None)(lambda _: print(*sys.modules))()", "app.py")
    modules = local.command("python", "app.py").stdout.split()
    assert "hydra_plugins.rankwise_launcher.launcher" in modules
    assert not [name for name in modules if name.startswith("rankwise") or "rankwise_launcher._" in name]


@pytest.mark.slow
def test_restarts_staging_and_a_second_sweep_in_the_same_directory(local):
    local.script("1 2 3", "numbers/data.txt")
    words = (TWO, "fault=once", f"{OURS}.data.source=numbers", f"{OURS}.stage.cache_dir={local.folder}/cache")
    first = sweep(local, *words)
    assert first.status == 1 and list(local.folder.glob("cache/**/data.txt"))
    assert sweep(local, *words, f"{OURS}.run.max_restarts=1").status == 0
    assert "sweep/.rankwise-2: trials: 1 succeeded" in local.rankwise("status", "sweep").stdout
    assert local.rankwise("resume", first.dir).returncode == 0
    assert local.rankwise("rerun", first.dir / "0", "run.dir=again", "run.max_restarts=1").returncode == 0
    assert Run(local.folder / "again/hydra").json("rank1-2.json")[1] == str(local.folder / "again/hydra")


@pytest.mark.slow
def test_bad_input_starts_nothing(local):
    run = sweep(local, f"{OURS}.watch.hang_timeout=5")
    assert run.status == 2 and "Did you mean watch.hang_timeout_s" in run.output and not run.dir.exists()


@pytest.mark.slow
def test_a_value_that_cannot_be_pickled_and_an_app_that_asks_submitit(local):
    run = sweep(local, TWO, "fault=unpicklable,submitit")
    assert run.status == 0 and "could not be pickled" in run.output
    assert Run(run.dir / "1").record["result"] == 2


@pytest.mark.slow
def test_ctrl_c_ends_a_study_that_tolerates_failures(local):
    write_app(local)
    study = ("hydra/sweeper=optuna", "hydra.sweeper.n_jobs=1", "hydra.sweeper.max_failure_rate=1", "lr=interval(0,1)")
    folder = local.folder / "sweep/.rankwise"
    started = local.spawn(sys.executable, "app.py", "-m", *study, "fault=wait", run_dir=folder)
    wait_for(lambda: "waiting" in Run(folder / "0").log(0))
    started.process.send_signal(signal.SIGINT)
    run = started.finish()
    assert run.status == 1 and len(run.json("sweep.json")["trials"]) == 1 and not run.survivors()


@pytest.mark.slow
@pytest.mark.parametrize("packing", [[], [f"{OURS}.sweep.pack_nodes=2"]], ids=["arrays", "packed"])
def test_optuna_drives_trials_of_two_nodes_on_slurm(login, packing):
    study = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=2", "lr=interval(0,1)")
    run = sweep(login, "hydra/launcher=rankwise_slurm", "hydra.launcher.nodes=2", *study, *packing)
    trials = [Run(run.dir / trial) for trial in "012"]
    assert run.status == 0 and f"Best value: {min(trial.record['result'] for trial in trials)}" in run.output
    assert all(len(set(trial.json("attempts/1/attempt.json")["hosts"])) == 2 for trial in trials)
    assert (trials[0].record["job_id"] == trials[1].record["job_id"]) == bool(packing)


@pytest.mark.slow
def test_submitting_to_slurm_without_waiting(login):
    run = sweep(login, "hydra/launcher=rankwise_slurm", f"{OURS}.run.wait=false", "fault=wait")
    assert run.status == 0
    wait_for(lambda: "waiting" in Run(run.dir / "0").log(0))
    assert login.rankwise("cancel", "sweep").returncode == 0
    assert Run(run.dir / "0").record["state"] == "cancelled"


@pytest.mark.slow
def test_outputs_come_back_under_mpirun_with_nothing_shared(login, testbed):
    cluster = ("hydra/launcher=rankwise_mpi", "hydra.launcher.hosts=[n1,n2]", f"hydra.sweep.dir={testbed.local}/sweep")
    assert sweep(login, *cluster, "fault=once", f"{OURS}.run.max_restarts=1").status == 0
    output = Run(testbed.disk("login") / "sweep/0")
    assert "rank1-1.json" in output.json("rank0-2.json")[4], "the second attempt finds what another host wrote"
    assert output.json("rank1-2.json")[0] == 0.2


def test_a_submitit_config_gives_the_batch_script_that_it_asks_for(local):
    launcher = r"""
        defaults: [rankwise_slurm]
        nodes: 2
        tasks_per_node: 4
        gres: gpu:${hydra.launcher.tasks_per_node}
        timeout_min: 90
        mem_gb: 2
        array_parallelism: 1
        additional_parameters: {mail-type: END}
        setup: ['cd \${HOME}']
    """
    local.script(launcher, "hydra/launcher/site.yaml")
    run = sweep(local, "hydra/launcher=site", f"{OURS}.run.dry=true", "lr=1,2")
    options = ("nodes=2", "ntasks-per-node=4", "gres=gpu:4", "time=90", "mem=2048M", "array=0-1%1", "mail-type=END")
    assert {"cd ${HOME}", *(f"#SBATCH --{option}" for option in options)} <= set(run.output.splitlines())
    assert run.status == 0 and not run.dir.exists()


@pytest.mark.slow
def test_an_app_that_starts_as_its_module_is_imported(local):
    local.script("import hydra\nhydra.main(version_base=None)(lambda _: open('calls', 'a').write('x'))()", "own/app.py")
    local.script("", "own/__init__.py")
    done = local.command("python", local.script("import own.app"), "-m", "hydra/launcher=rankwise_local")
    assert done.returncode == 0 and text_of(local.folder / "calls") == "x"
