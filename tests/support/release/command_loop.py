"""Runs one `lakemill` command for each line of input, so that they share their imports and their JVM.

Usage: command_loop MODULE:FUNCTION. A line is [arguments, file for standard output]; the answer is the exit status.
"""

import json
import os
import sys
from pkgutil import resolve_name


def run(main, arguments, output):
    with open(output, "w") as file:
        os.dup2(file.fileno(), 1)
    sys.argv = ["lakemill", *arguments]
    try:
        main()
    except SystemExit as ending:
        return ending.code or 0
    finally:
        sys.stdout.flush()
    return 0


if __name__ == "__main__":
    main = resolve_name(sys.argv[1])
    with open(os.dup(1), "w") as answers:
        for line in sys.stdin:
            print(run(main, *json.loads(line)), file=answers, flush=True)
