"""What a verdict says: its headline, the lines that it quotes, and its advice."""

import pytest
from logs.log_cases import CASES

from rankwise.diagnosis.advice import next_step
from rankwise.diagnosis.program import Program
from rankwise.diagnosis.render import headline
from rankwise.results.verdict import Kind, Verdict

LOGS = {case.name: case.text for case in CASES}
WATCHDOG = "Rank 0 gave up with: Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE)"


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("step 1 loss 2.0\nstep 2 loss 1.9\n", "INCONCLUSIVE  no failure found"),
        ("Done\n" + "step 1 loss 2.0\n" * 3, "INCONCLUSIVE  no failure found"),
        ("Done\n" + "copying a shard\n" * 40, "INCONCLUSIVE  no failure found"),
        ("step 1 loss 2.0\nTraining complete.\n", "SUCCEEDED"),
    ],
)
def test_only_a_log_that_shows_its_end_has_succeeded(diagnose, log, expected):
    assert headline(diagnose(log)) == expected


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("a fatal line that fits no kind", "FATAL: the pressure solver diverged in block 12"),
        ("a heading above the reason", "There is no domain decomposition"),
        ("pals: an exit code", "Exited with code 3 after: mesh block 7 has a negative volume"),
        ("only one rank says why it exits", "Exited with code 3: Error: block 7 has a negative volume"),
        ("pyxis: the registry refuses", "401 Unauthorized"),
        ("apptainer: another reason", "failed to find loop device"),
        ("made_mpich_fabric.log", "UNDELIVERABLE"),
        ("made_shredded_last_attempt.log", "SyntaxError: invalid syntax"),
    ],
)
def test_the_summary_gives_the_reason(diagnose, name, words):
    assert words in diagnose(LOGS[name]).summary


def test_a_sanitizers_error_has_its_own_stack_only(diagnose):
    verdict = diagnose(
        "==7==ERROR: AddressSanitizer: heap-use-after-free on address 0x6020 at pc 0x55bb bp 0x7ffe sp 0x7ffe\n"
        "READ of size 4 at 0x6020 thread T0\n"
        "    #0 0x7f26 in __interceptor_memcpy ../../src/libsanitizer/sanitizer_common/interceptors.inc:827\n"
        "    #1 0x55bb in mesh::cell(int, int) /p/mesh.cpp:10:3\n"
        "    #2 0x55bc in main /p/mesh.cpp:20\n"
        "    #3 0x7f27 in __libc_start_main_impl ../csu/libc-start.c:360\n\n"
        "0x6020 is located 0 bytes inside of 8-byte region [0x6020,0x6028)\n"
        "freed by thread T0 here:\n"
        "    #0 0x55bd in main /p/mesh.cpp:19\n"
    )
    assert [line for line in verdict.evidence if "mesh.cpp" in line] == [
        "/p/mesh.cpp:10 in mesh::cell(int, int)",
        "/p/mesh.cpp:20 in main",
    ]


@pytest.mark.parametrize("when", ["before MPI_INIT", "after MPI_FINALIZE"])
def test_an_mpi_call_at_the_wrong_time_is_named(diagnose, when):
    verdict = diagnose(
        f"*** The MPI_Comm_rank() function was called {when} was invoked.\n"
        "*** This is disallowed by the MPI standard.\n"
        "*** Your MPI job will now abort.\n"
        "srun: error: a2: task 0: Exited with exit code 1\n"
    )
    assert f"MPI_Comm_rank() function was called {when}" in verdict.summary


@pytest.mark.parametrize(
    ("args", "style", "changes_style"), [({"lr": 1}, "space", True), ({"lr": 1}, "hydra", False), ({}, "space", False)]
)
def test_a_hydra_app_that_was_given_flags(args, style, changes_style):
    summary = "sys.exit(2): app.py: error: unrecognized arguments: --lr"
    verdict = Verdict(kind="exit_code", summary=summary, evidence=["hydra/main.py:86 in decorated_main"])
    step = next_step(verdict, "r", {"config": {"args": args}, "run": {"arg_style": style}})
    assert "KEY=VALUE" in step and ("rerun r run.arg_style=hydra" in step) == changes_style


def test_an_exit_quotes_its_own_ranks_lines(diagnose):
    log = "2: cell 7 is inverted\n0: waiting for the halo\nsrun: error: a2: task 2: Exited with exit code 3\n"
    verdict = diagnose(log)
    assert "cell 7 is inverted" in verdict.summary and "halo" not in str(verdict)


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("made_fortran_runtime.log", "stress.f90:212"),
        ("gfortran: no such file", "src/grid.f90:27"),
        ("gfortran: a segfault", "/w/flux.f90:14"),
        ("ray: nested tasks", "/w/worker.py:12"),
    ],
)
def test_the_place_is_the_programs_own_line(diagnose, name, place):
    assert diagnose(LOGS[name]).place.startswith(place)


def test_a_fortran_error_does_not_take_the_place_of_the_script_that_ran_it(diagnose):
    log = (
        "Fortran runtime error: End of file\n"
        'Traceback (most recent call last):\n  File "/w/drive.py", line 8, in parse\nKeyError: 3\n'
    )
    verdict = diagnose(log)
    assert (verdict.kind, verdict.place) == ("exit_code", "")


@pytest.mark.parametrize(
    ("log", "wanted", "unwanted"),
    [
        (LOGS["gfortran: a segfault"], "-fcheck=all", "PYTHON"),
        (LOGS["made_pals_exit.log"], "gdb", "PYTHON"),
        (LOGS["real_torchrun_abort.log"], "PYTHONFAULTHANDLER", "gdb"),
        (LOGS["made_mpich_fabric.log"], "FI_LOG_LEVEL", "NCCL"),
        (LOGS["made_ucx_ofi.log"], "memlock", "IFNAME"),
        (LOGS["made_gloo_loopback.log"], "GLOO_SOCKET_IFNAME", "memlock"),
        (LOGS["jax: the task's own error comes first"], "XLA_", "TORCH"),
        (LOGS["rocm: a kernel's fault"], "AMD_SERIALIZE_KERNEL", "CUDA"),
        (LOGS["made_watchdog_dump.log"], "init_process_group(timeout=...)", "hang_timeout_s"),
        (LOGS["made_jax_coordination.log"], "pystack", "init_process_group"),
        (LOGS["made_pasted_second_node.log"], "data.source", "first frame"),
        ("Fatal error in PMPI_Bcast: Message truncated, error stack:\n", "calls", "TORCH"),
        ("a1:7:7 [0] NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory\n", "memlock", "IFNAME"),
        ("[rank2]: RuntimeError: Dataset not found or corrupted. You can use download=True\n", "data.source", "once"),
        ("[rank1]: FileExistsError: [Errno 17] File exists: '/data/cifar'\n", "staging.once", "first frame"),
        ("[rank1]: RuntimeError: File not found or corrupted.\n", "staging.once", "first frame"),
        ("[rank1]: KeyError: 'label'\n", "first frame", "once"),
        ("[rank0]: RuntimeError: No CUDA GPUs are available\n", "torch.version.cuda", "a rank"),
        ("[rank0]: RuntimeError: No HIP GPUs are available\n", "rocm-smi", "nvidia"),
        ("solver: no CUDA-capable device is detected\n", "nvidia-smi", "torch"),
        ("[rank5]: RuntimeError: CUDA error: invalid device ordinal\n", "one GPU a rank", "nvidia-smi"),
        ("failed (exitcode: -7) local_rank: 1 (pid: 70) of binary: /v/python\n", "/dev/shm", "MALLOC"),
        ("RuntimeError: Timed out initializing process group in store based barrier\n", "world size", "gdb"),
        ("RuntimeError: Socket Timeout\n", "pystack", "gdb"),
        (LOGS["pyxis: a hook crashes"], "container", "sender"),
        (LOGS["ucx: a retry count is no promise to retry"], "ibstat", "interface"),
        (LOGS["deepspeed: no loss scale is left"], "bf16", "batch"),
    ],
    ids=lambda value: value[:24],
)
def test_advice_fits_the_log(diagnose, log, wanted, unwanted):
    advice = diagnose(log).next_step
    assert wanted in advice and unwanted not in advice


@pytest.mark.parametrize(
    ("kind", "summary", "notes", "job", "wanted"),
    [
        ("hang", "stuck at fit.py:7", [WATCHDOG], None, "init_process_group(timeout=...)"),
        ("hang", "stuck", [WATCHDOG], {"function": "workflows.train.loop:train"}, "train.collective_timeout_s"),
        ("hang", "stuck at fit.py:7", [], None, "watch.hang_timeout_s"),
        ("python_exception", "AssertionError: the integrity check failed", [], None, "rerun r data.source=PATH"),
        ("python_exception", "FileExistsError: [Errno 17] File exists: 'data'", [], None, "staging.once"),
        ("network", "Call to ibv_reg_mr failed: Cannot allocate memory", [], None, "cluster.sbatch.propagate=NONE"),
        ("gpu_binding", "cluster.gpus_per_node is 2, but torch can use no GPU: no driver", [], None, "nvidia-smi"),
        ("gpu_binding", "torch can use a GPU on n1, but none here: no driver", [], None, "torch.version.cuda"),
        ("gpu_binding", "torch sees none of its GPUs", [], None, "nvidia-smi"),
        ("gpu_binding", "torch sees no GPU, and on n1 it does", [], None, "nvidia-smi"),
        ("gpu_binding", "Duplicate GPU detected", [], None, "cluster.gpus_per_node=N"),
        ("collective_mismatch", "rank 1 called MPI_Bcast", [], {"workflow": 7}, "rankwise logs r"),
    ],
)
def test_advice_for_a_run(kind, summary, notes, job, wanted):
    assert wanted in next_step(Verdict(kind=kind, summary=summary, notes=notes), "r", job)


@pytest.mark.parametrize("run", ["r", None])
def test_every_kind_has_advice_that_needs_no_torch(run):
    for kind in set(Kind.__args__) - {"none"}:
        for program in (Program(0), Program.FORTRAN | Program.MPI):
            advice = next_step(Verdict(kind=kind, summary="x"), run, program=program)
            assert advice and not any(word in advice for word in ("TORCH", "PYTHON", "GLOO", "pystack")), kind
