import json
import textwrap

import pytest
from harness import Run

STEP = """
    import json, os, pathlib, socket, sys, time
    name = sys.argv[1]
    folder, outputs = pathlib.Path(os.environ["FOLDER"]), pathlib.Path(os.environ["RANKWISE_RUN_DIR"], "outputs")
    got = {
        key.removeprefix("RANKWISE_DATA_"): {path.name: path.read_text() for path in pathlib.Path(value).iterdir()}
        for key, value in os.environ.items() if key.startswith("RANKWISE_DATA_")
    }
    print(json.dumps({"got": got, "argv": sys.argv[2:], "host": socket.gethostname()}), flush=True)
    (folder / f"started-{name}").touch()
    while (folder / f"hold-{name}").exists():
        time.sleep(0.05)
    if (folder / f"fail-{name}").exists():
        raise ValueError(f"{name} is broken")
    if name != "silent" and os.environ["RANK"] == "0" and outputs.exists():  # A lone run has no such folder.
        (outputs / "made").write_text(f"{name} {os.environ['RANKWISE_ATTEMPT']}")
"""


class Steps:
    """Pipelines of one script, which a test holds up or breaks with the files hold-NAME and fail-NAME."""

    def __init__(self, machine):
        self.machine, self.folder = machine, machine.folder
        self.script = machine.script(STEP, "step.py")
        machine.env["FOLDER"] = str(self.folder)

    def start(self, yaml, *overrides, **options):
        (self.folder / "my.yaml").write_text(textwrap.dedent(yaml))
        return self.machine.start("pipeline", "--config-dir", ".", "--config-name", "my", *overrides, **options)

    def start_one(self, name, *overrides):
        return self.machine.start("run", "cluster.ranks_per_node=1", *overrides, "--", self.script, name)

    def set(self, *flags):
        for flag in flags:
            (self.folder / flag).touch()

    def clear(self, *flags):
        for flag in flags:
            (self.folder / flag).unlink()

    def has_started(self, *names):
        return all((self.folder / f"started-{name}").exists() for name in names)

    @staticmethod
    def states(pipeline):
        return {path.parent.name: Run(path.parent).record["state"] for path in pipeline.dir.glob("*/run.json")}

    @staticmethod
    def printed(pipeline, step, rank=0):
        run = Run(pipeline.dir / step)
        return json.loads(run.log(rank, run.record["attempts"]).splitlines()[0])


@pytest.fixture
def steps(local):
    return Steps(local)


@pytest.fixture
def cluster_steps(login):
    return Steps(login)
