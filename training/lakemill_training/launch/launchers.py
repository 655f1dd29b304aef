"""The one interface through which the `train` stage starts its ranks, here or on a cluster."""

from typing import Protocol

from lakemill import extras
from lakemill.config import Config
from lakemill.orchestration.placement import launcher_problems, refuse
from lakemill.pipeline.stage import StageContext
from lakemill_training.engine.job import Job, JobListener
from lakemill_training.launch import local
from lakemill_training.launch.aws_batch import BatchJob
from lakemill_training.launch.kubernetes import IndexedJob
from lakemill_training.launch.remote import RemoteLauncher


class Launcher(Protocol):
    def reattach(self) -> bool:
        """Whether an earlier attempt's ranks are still at this work. If not, none is left that could write to it."""

    def launch(self, job: Job, listener: JobListener) -> None:
        """Start the ranks, or follow those that were reattached. Returns when the last checkpoint is published.

        SIGTERM or SIGINT makes the ranks save, and raises Interrupted. A failure is raised with its first cause.
        """


class LocalLauncher:
    def reattach(self) -> bool:
        return False  # local ranks die with their launcher

    def launch(self, job: Job, listener: JobListener) -> None:
        local.launch(job, listener)


def check_launcher(config: Config) -> None:
    launcher = config.train.launcher
    if launcher != "local":
        refuse(launcher_problems(config), f"train with the launcher {launcher}")
    if launcher == "kubernetes":
        extras.require("kubernetes")


def launcher_for(context: StageContext) -> Launcher:
    if context.config.train.launcher == "local":
        return LocalLauncher()
    scheduled = BatchJob if context.config.train.launcher == "batch" else IndexedJob
    return RemoteLauncher(scheduled(context.config, context.work), context.config, context.work)
