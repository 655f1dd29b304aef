"""Copy this file into an Airflow dags folder. It makes NAME_ingest and NAME_retrain for each lakemill config.

LAKEMILL_CONFIGS     config files, or folders of them, separated like PATH (default: `pipelines` beside this file)
LAKEMILL_EXECUTABLE  the `lakemill` command on the workers (default: the one in Airflow's environment)
"""

import os
from pathlib import Path

from lakemill.orchestration.airflow import build_dags

configs = os.environ.get("LAKEMILL_CONFIGS") or str(Path(__file__).with_name("pipelines"))
globals().update(build_dags(configs.split(os.pathsep), executable=os.environ.get("LAKEMILL_EXECUTABLE")))
