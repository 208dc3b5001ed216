"""A program that tries imports: RESULTS FOLDER FIRST_STATEMENT STATEMENT...

Each statement runs in a fork of its own, after the first, so that none can crash or help another.
RESULTS gets a line of JSON for each, with its exit status and what it printed.
"""

import json
import os
import sys
import tempfile
import traceback


def _in_a_fork(statement: str) -> tuple[int, str]:
    with tempfile.TemporaryFile() as output:
        if (child := os.fork()) == 0:
            status = 0
            try:
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
                exec(statement, {})
            except BaseException:
                traceback.print_exc()
                status = 1
            finally:
                sys.stderr.flush()
                os._exit(status)
        ending = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        return ending, output.read().decode(errors="replace")


if __name__ == "__main__":
    results, folder, first, *statements = sys.argv[1:]
    del sys.argv[1:]  # A module may parse them.
    sys.path[:1] = [folder] if folder else []
    os.chdir(os.path.dirname(results))  # A module may write where it runs.
    exec(first, {})
    with open(results, "w") as file:
        for statement in statements:
            print(json.dumps(_in_a_fork(statement)), file=file, flush=True)
