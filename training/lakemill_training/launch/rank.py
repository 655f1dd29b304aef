"""The program that torchrun starts for each rank."""

import argparse
import os
import resource
import signal
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from lakemill.errors import Interrupted, LakemillError
from lakemill.startup import collect_less_often
from lakemill_training.launch.events import Reporter


def main() -> None:
    collect_less_often()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path, help="a Job, as JSON")
    parser.add_argument("--meet", default="env://", help="the ranks' init_method")
    parser.add_argument("--lifeline", action="store_true", help="stop on a byte from standard input; die at its end")
    arguments = parser.parse_args()

    rank, stop = int(os.environ["RANK"]), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    if arguments.lifeline:
        threading.Thread(target=_hold_lifeline, args=(stop,), daemon=True).start()
    with suppress(ValueError, OSError):  # each open shard takes a descriptor
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    reporter = Reporter(rank)
    reporter.started()

    status, cause = 0, ""
    try:
        _train(arguments.job, arguments.meet, reporter, stop)
    except LakemillError as error:
        status, cause = error.exit_status, str(error)
    except Exception as error:
        traceback.print_exc()
        status, cause = 1, _explain(rank, error)
    reporter.ended(status, cause)
    os._exit(status)  # an orderly exit could wait for ever on a collective that a failed peer will not join


def _hold_lifeline(stop: threading.Event) -> None:
    """Stop on a byte from standard input, and exit at its end, which even a killed launcher causes."""
    while os.read(0, 1):
        stop.set()
    os._exit(1)


def _train(job_file: Path, meet: str, reporter: Reporter, stop: threading.Event) -> None:
    # Imported only now, so that the lifeline is held during the seconds that torch takes.
    from lakemill_training.engine.job import Job
    from lakemill_training.engine.loop import train
    from lakemill_training.launch.devices import join, leave

    job = Job.model_validate_json(job_file.read_bytes())
    mesh, dtype = join(job, meet, reporter)
    try:
        train(job, mesh, dtype, reporter, stop.is_set)
    except Interrupted:
        leave(mesh)
        raise
    leave(mesh)


def _explain(rank: int, error: BaseException) -> str:
    while error.__cause__:  # torch's pipeline wraps what a stage raises
        error = error.__cause__
    text = str(error).strip().partition("\n")[0]
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return f"Rank {rank} ran out of memory. Lower train.micro_batch, set train.recompute, or use more ranks."
    return f"Rank {rank} failed with {type(error).__name__}: {text}"


if __name__ == "__main__":
    main()
