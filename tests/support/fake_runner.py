"""A handler for a sweep's worker process that imports no JAX, so that the worker starts quickly."""

import os
import signal

from sketchax.sweeps._trial import TrialResult


class FakeRunner:
    """Acts as the `entry` of a trial says, and logs its process id."""

    def run_trial(self, trial, log_path, options):
        log_path.write_text(str(os.getpid()))
        if trial.entry == "kill":
            signal.raise_signal(signal.SIGKILL)
        if trial.entry == "raise":
            return TrialResult("crashed", "An exception.")
        return TrialResult("done")
