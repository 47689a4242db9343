"""Compiles a grammar in a child process with limits, before this process compiles it.

A short schema can cost llguidance hours, as by intersecting thirty patterns, and a call that has
begun cannot be stopped. This file is also that process's program, so it imports little.
"""

import os
import subprocess
import sys
import threading
from contextlib import suppress

SECONDS = 5
MEMORY_BYTES = 1 << 30
# Smaller than the parent's thread stacks, so that a grammar that passes here fits there.
STACK_BYTES = 4 << 20


def survives(source: str) -> bool:
    """Whether compiling ends within the limits. It may yet end in an error."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-S", __file__],
            input=source.encode(),
            capture_output=True,
            env=environment,
            timeout=4 * SECONDS if sys.platform != "win32" else SECONDS,
            # Ctrl-C is for the server, which finishes its requests.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 0


def _compile() -> None:
    from llguidance import LLMatcher

    source = sys.stdin.buffer.read().decode()
    if sys.platform != "win32":
        import resource

        # Processor time, so that a busy machine refuses no more than an idle one.
        limits = {resource.RLIMIT_CPU: SECONDS, resource.RLIMIT_DATA: MEMORY_BYTES}
        for kind, limit in {**limits, resource.RLIMIT_CORE: 0}.items():
            with suppress(ValueError, OSError):  # It is lower already.
                resource.setrlimit(kind, (limit, limit))
    threading.stack_size(STACK_BYTES)
    (thread := threading.Thread(target=LLMatcher.validate_grammar, args=(source,))).start()
    thread.join()


if __name__ == "__main__":
    _compile()
