"""Making lakemill's own processes start and end sooner. A program that imports lakemill is left as it is."""

import atexit
import gc


def collect_less_often() -> None:
    """Make full garbage collections rare, and skip those at exit.

    torch and MLflow make a million objects on import, which never die. Walking them again and again takes a quarter
    of a short command's time. Young garbage is collected as often as before.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)
