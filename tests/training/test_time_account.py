import time


def test_a_real_run_with_a_restart_and_a_resume_is_accounted_for(local):
    script = local.script("""
        import os, sys, time
        from rankwise import training

        attempt = int(os.environ["RANKWISE_ATTEMPT"])
        for step in {1: range(1, 7), 2: range(5, 9), 3: range(9, 11)}[attempt]:
            time.sleep(0.1)
            training.step(step)
        sys.exit(75 if attempt < 3 else 0)
    """)
    began = time.time()
    run = local.run("run", "cluster.ranks_per_node=1", "run.max_restarts=1", "--", script)
    first_s = time.time() - began
    assert run.record["attempts"] == 2, run
    began = time.time()
    resumed = local.rankwise("resume", run.dir)
    both_s = first_s + time.time() - began

    seconds = run.verdict["time"]["seconds"]
    assert seconds["training"] > 0.9 and seconds["repeated"] > 0.15 and seconds["recovery"] > 0
    assert seconds["unknown"] == seconds["staging"] == 0
    assert sum(seconds.values()) < both_s
    line = resumed.stdout.splitlines()[-1]
    assert line.startswith("  Time: ") and "repeated steps" in line
    assert line.removeprefix("  Time: ") in (run.dir / "report.html").read_text()
    for command in ("status", "diagnose"):
        assert line in local.rankwise(command, run.dir).stdout
