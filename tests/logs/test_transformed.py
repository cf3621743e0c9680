"""What happens to a log on its way to us must not change its verdict."""

import gzip
import random
import re

import pytest
from logs.log_cases import CASES, SAMPLES

LABEL = re.compile(r"(\d+): (.*)", re.DOTALL)
TAG = re.compile(r"(\[1,\d+\]<std(?:out|err)>:)(.*)", re.DOTALL)


def each_line(change):
    def transform(text, rng):
        return "".join(change(line, rng) + "\n" for line in text.removesuffix("\n").split("\n"))

    return transform


def cut(text, rng, most):
    points = sorted(rng.sample(range(1, len(text)), min(rng.randint(0, most), len(text) - 1))) if text else []
    return [text[start:end] for start, end in zip([0, *points], [*points, None], strict=True)]


def colour(line, rng):
    return "".join(f"\x1b[{rng.randint(30, 37)};1m{piece}\x1b[0m" for piece in cut(line, rng, 3))


def shred(line, rng):
    found = LABEL.fullmatch(line)
    return "\n".join(f"{found[1]}: {piece}" for piece in cut(found[2], rng, 3)) if found else line


def chunk(line, rng):
    found = TAG.fullmatch(line)
    if not found or "<std" in found[2]:
        return line
    return "[1,0]<stddiag>:.".join(found[1] + piece for piece in cut(found[2], rng, 3))


def bar(line, rng):
    return "\r 5%|#   | 5/100 [00:10<03:00, 2.88s/it]" + line if re.match(r"\[rank|\[E|slurm|srun", line) else line


def relabel(form):
    def transform(text, rng):
        return re.sub(
            r"(?m)^(?:(\d+): |\[1,(\d+)\]<std\w+>:)", lambda found: form.format(int(found[1] or found[2])), text
        )

    return transform


def noise(line, rng):
    chatter = ["wandb: error_rate=0.1 nan_count=0", "", "UserWarning: this is deprecated", "\x00\x00", "caf\udce9"]
    return f"{rng.choice(chatter)}\n{line}" if re.match(r"\d+: |\[1,|srun", line) else line


def interleave(text, rng):
    """Reorders neighbouring lines of different tasks."""
    lines = text.split("\n")
    for _ in range(10 * len(lines)):
        at = rng.randrange(len(lines) - 1) if len(lines) > 1 else 0
        owners = [found[1] for line in lines[at : at + 2] if (found := LABEL.match(line) or TAG.match(line))]
        if len(set(owners)) == 2:
            lines[at : at + 2] = reversed(lines[at : at + 2])
    return "\n".join(lines)


def number(text, rng):
    return "".join(f"[{1744 + index}] {line}\n" for index, line in enumerate(text.split("\n")))


PREEMPTED = """0: step 1 loss 3.0
slurmstepd: error: *** JOB 7 ON z9 CANCELLED AT 2024-07-04T08:17:00 DUE TO PREEMPTION ***
srun: Job step aborted: Waiting up to 32 seconds for job step to finish.
[rank0]: RuntimeError: DataLoader worker (pid 9) is killed by signal: Terminated.
srun: error: z9: task 0: Killed
resuming from the last checkpoint
step 1 loss 3.0
"""

TRANSFORMS = {
    "colour": each_line(colour),
    "crlf": lambda text, rng: text.replace("\n", "\r\n"),
    "collector": each_line(lambda line, rng: "2019-06-02T16:13:44.884Z: " + line),
    "shred": each_line(shred),
    "chunk": each_line(chunk),
    "bar": each_line(bar),
    "noise": each_line(noise),
    "interleave": interleave,
    "srun padded": relabel("{:3}: "),
    "open mpi 4": relabel("[1,{}]<stderr>:"),
    "open mpi 5": relabel("[prterun-x-1@1,{}]<stderr>: "),
    "mpich": relabel("[{}] "),
    "line numbers": number,
    "appended": lambda text, rng: PREEMPTED + text,
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_transform_keeps_the_verdict(name, seed, diagnose):
    wrong = []
    for case in CASES if seed else [*SAMPLES, *random.Random(name).sample(CASES, 25)]:
        text = TRANSFORMS[name](case.text, random.Random(f"{seed} {case.name}"))
        verdict = diagnose(text.encode(errors="surrogateescape"))
        some_culprits = set(verdict.ranks) <= set(case.ranks) and bool(verdict.ranks) == bool(case.ranks)
        if verdict.kind not in case.kinds or not some_culprits:
            wrong.append(f"{case.name}: {verdict.kind} {verdict.ranks} {verdict.summary[:60]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "gzip"])
def test_encoding_keeps_the_verdict(encoding, diagnose):
    for case in SAMPLES:
        case.check(diagnose(gzip.compress(case.text.encode()) if encoding == "gzip" else case.text.encode(encoding)))
