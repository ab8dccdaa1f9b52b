"""Jobs on SLURM and on Ray, through datatrove's executors."""

import shlex
import shutil
import subprocess
import sys
import uuid
from collections.abc import Callable
from typing import Any

from datatrove.executor import RayPipelineExecutor, SlurmPipelineExecutor
from datatrove.utils.logging import logger

from argonne.console import log, plural
from argonne.data.store.executors import Job
from argonne.errors import UserError, first_line, import_extra

_RAY_SETTINGS: dict[str, Callable[[str], Any]] = {"cpus-per-task": int, "mem-per-cpu-gb": float, "time": int}

logger.disable("datatrove")  # it would log each job's pipeline, and statistics that ours has none of


class Slurm:
    """An array of jobs. What `settings` leave out is as the cluster has it."""

    def __init__(self, settings: dict[str, str]) -> None:
        if not shutil.which("sbatch"):
            raise UserError("--executor slurm needs sbatch, which was not found. Run it on the cluster's login node.")
        self._settings = settings

    def __call__(self, job: Job, jobs: int) -> None:
        name = f"argonne-prepare-{uuid.uuid4().hex[:8]}"
        output = str(job.logs).replace("%", "%%") + "/%A_%a.out"
        unset = dict.fromkeys(["mem-per-cpu", "partition", "time"])
        options = unset | {"job-name": name, "output": output, "error": output} | self._settings | {"wait": ""}
        array = _SlurmArray([job], jobs, "", "", qos="", sbatch_args=options, logging_dir=str(job.logs))
        log(f"waiting for {plural(jobs, 'job')} on SLURM, named {options['job-name']}")
        try:
            array.launch_job()
        except subprocess.CalledProcessError as error:
            if not error.output:  # it prints the number of a job that it accepts
                raise UserError("sbatch refused the jobs, for the reason above. Check --executor-args.") from None
        except KeyboardInterrupt:
            if "job-name" not in self._settings:  # the user's name may be that of other jobs too
                subprocess.run(["scancel", "--name", name], check=False)
            raise


class _SlurmArray(SlurmPipelineExecutor):
    """Runs this Python, whatever is on the PATH, and quotes the paths that datatrove would put in its script bare."""

    def get_launch_file_contents(self, sbatch_args: dict, run_script: str) -> str:
        options = {key: value and shlex.quote(str(value)) for key, value in sbatch_args.items() if value is not None}
        pickled = self.logging_dir.resolve_paths("executor.pik")
        command = shlex.join([sys.executable, "-m", "datatrove.tools.launch_pickled_pipeline", pickled])
        return super().get_launch_file_contents(options, f"RAYON_NUM_THREADS=$SLURM_CPUS_PER_TASK {command}")

    def launch_merge_stats(self) -> None:
        """There are none to merge, and so no reason to queue again."""


class Ray:
    """Tasks on a cluster that is running already."""

    def __init__(self, settings: dict[str, str]) -> None:
        self._ray = import_extra("ray", "--executor ray", "'argonne[cluster]'")
        self._settings = {"cpus_per_task": 1}
        for key, value in settings.items():
            try:
                self._settings[key.replace("-", "_")] = _RAY_SETTINGS[key](value)
            except (KeyError, ValueError):
                raise UserError(
                    f"--executor-args has {key}={value}, but Ray takes a number for {', '.join(_RAY_SETTINGS)}"
                ) from None

    def __call__(self, job: Job, jobs: int) -> None:
        threads = {"RAYON_NUM_THREADS": str(self._settings["cpus_per_task"])}
        try:
            connection = self._ray.init("auto", runtime_env={"env_vars": threads}, logging_level="warning")
        except ConnectionError as error:
            raise UserError(
                f"--executor ray found no cluster ({first_line(error)}). Run `ray start --head`, or set RAY_ADDRESS."
            ) from None
        log(f"waiting for {plural(jobs, 'job')} on Ray")
        with connection:
            RayPipelineExecutor([job], jobs, logging_dir=str(job.logs), **self._settings).run()
