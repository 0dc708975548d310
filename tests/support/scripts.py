"""Run many scripts for the price of one import of torch: each in a fork of this process.

As a program it reads a JSON list of scripts, and prints each one's exit code and output.
"""

import json
import os
import subprocess
import sys
import tempfile
import traceback


def outcomes(scripts, environment=None):
    done = subprocess.run(
        [sys.executable, "-c", f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"],
        input=json.dumps(list(scripts)),
        env=(environment or os.environ) | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=240,
    )
    return json.loads(done.stdout)


def _outcome(script):
    with tempfile.TemporaryFile() as output:
        if (child := os.fork()) == 0:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            code = 0
            try:
                exec(script, {"__name__": "__main__"})
            except BaseException:
                traceback.print_exc()
                code = 1
            sys.stdout.flush()
            os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        return code, output.read().decode(errors="replace")


if __name__ == "__main__":
    import resource

    import torch

    if not (torch.version.cuda or torch.version.hip):  # These imports are slow, but might start a GPU.
        import torch.fx.experimental.symbolic_shapes

        torch.testing.assert_close(torch.ones(1), torch.ones(1))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print(json.dumps([_outcome(script) for script in json.load(sys.stdin)]))
