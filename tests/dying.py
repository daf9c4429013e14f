"""Runs the command line in a process that gets a signal at a chosen moment."""

import multiprocessing
import os
import re
import signal
import sys

from coherl.cli import main

# The server has done the imports, which are half of a short run's time. It computes nothing, so it is safe to fork.
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["coherl.cli", "coherl.training.launch", "pytest"])


def run(command, pattern, nth, stop=signal.SIGKILL):
    """Gets `stop` just before the nth rename or removal of a path that matches. Gives the exit status."""
    process = _SERVER.Process(target=_watched, args=(command, pattern, nth, stop))
    process.start()
    process.join()
    return process.exitcode


def _watched(command, pattern, nth, stop):
    matches = []

    def watch(event, arguments):
        if event not in ("os.rename", "shutil.rmtree"):
            return
        path = arguments[0]
        if os.path.exists(path) and re.search(pattern, str(path)):
            matches.append(path)
            if len(matches) == nth:
                os.kill(os.getpid(), stop)

    sys.addaudithook(watch)
    sys.exit(main(command))
