"""Keeping the ranks of an MPI job from each running perfcal into the same files."""

import os
from pathlib import Path

#: The variables in which each launcher gives the number of ranks, and a process's own. Slurm sets
#: these two only under srun, and not in a batch script.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),
    ("PALS_LOCAL_SIZE", "PALS_RANKID"),
    ("FLUX_JOB_SIZE", "FLUX_TASK_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)
_RANK = "{rank}"


def own_output(out: Path, command: str) -> Path:
    """`out`, with this process's rank for `{rank}`. Refuses one that several ranks would share."""
    launched = (each for each in _LAUNCHERS if os.environ.get(each[0], "").isdecimal())
    size, rank = (os.environ.get(name, "0") for name in next(launched, ("", "")))
    if int(size) > 1 and _RANK not in str(out):
        from perfcal_runtime.errors import InputError

        right = f"perfcal {command} -- mpirun -n {size} ./app"
        if command == "calibrate":
            right = f"perfcal calibrate, which uses every core by itself, or {right}"
        raise InputError(
            f"this is one of {size} MPI ranks, whose results would replace each other. Run it "
            f"once, with no launcher before it: {right}. For a result from each rank, put {_RANK} "
            "in --out"
        )
    return Path(str(out).replace(_RANK, rank))
