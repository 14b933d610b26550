import os
import subprocess
import sys


def start_python(*arguments, **environment):
    command, environment = (
        [sys.executable, *map(str, arguments)],
        os.environ | {k: str(v) for k, v in environment.items()},
    )
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_for_output(process):
    output, _ = process.communicate()
    assert process.returncode == 0, output[-6000:]
    return output.strip()
