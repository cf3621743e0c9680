"""rankwise's own lines beside a program's progress bar."""


def test_a_message_never_lands_inside_a_progress_bar(local):
    script = local.script("""
        import os, sys, time
        from rankwise.supervisor.rank import link

        def wait_until_shown(text):
            while text not in open("console-0.txt").read():
                time.sleep(0.05)

        print("\\r 50%|##  |", end="", file=sys.stderr)
        wait_until_shown("50%")
        link.send("divergence", found={"name": "loss", "step": 3})
        wait_until_shown("since step 3")
        print("\\r100%|####|", file=sys.stderr)
    """)
    run = local.run("run", "cluster.ranks_per_node=1", "--", script)
    assert "50%|##  |\nrankwise: On rank 0, loss has been NaN or Inf since step 3.\n" in run.output
    assert (run.dir / "attempts/1/ranks/0/output.log").read_bytes() == b"\r 50%|##  |\r100%|####|\n"
