"""Does what a page of the docs tells its reader to do."""

import re


def blocks(page):
    """Each fenced block's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)


def write_files_of(page, machine):
    """Write each block that begins with `# FILE` as that file."""
    for _, text in blocks(page):
        if named := re.match(r"# ([\w/-]+\.\w+)\n", text):
            machine.script(text, named[1])


def follow_page(page, machine, env=None):
    """Write the page's files, run its `sh` blocks in one shell, and return what they printed."""
    write_files_of(page, machine)
    commands = "".join(text for language, text in blocks(page) if language == "sh")
    done = machine.command("bash", "-e", "-c", commands, env=env, timeout_s=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr
