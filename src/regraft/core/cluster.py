"""Where this process stands among those that torchrun or SLURM's srun started, read from the environment."""

import os
import re
from dataclasses import dataclass

_FIRST_PORT = 15000
_PORTS = 15000  # so that all lie below those that Linux hands out by itself


@dataclass(frozen=True)
class Placement:
    world_size: int = 1
    rank: int = 0
    local_rank: int = 0  # among the processes on this machine
    rendezvous: str = "env://"  # where the processes meet, as torch.distributed takes it


def placement() -> Placement:
    """Return this process's placement. torchrun's variables come first, as srun may have started torchrun."""
    variables = os.environ
    if "LOCAL_WORLD_SIZE" in variables:
        return Placement(
            world_size=int(variables["WORLD_SIZE"]),
            rank=int(variables["RANK"]),
            local_rank=int(variables["LOCAL_RANK"]),
        )
    # A batch script and an salloc shell see SLURM_NTASKS too, but only a step of srun has that many processes.
    # With `srun --pty`, just one of them has the terminal in which commands are typed.
    tasks = int(variables.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1 or "SLURM_PTY_PORT" in variables:
        return Placement()
    host = variables.get("MASTER_ADDR") or _first_host(variables["SLURM_STEP_NODELIST"])
    # Other jobs, and other steps of this job, may share the machine.
    step = int(variables["SLURM_JOB_ID"]) * 100 + int(variables.get("SLURM_STEP_ID", 0))
    port = variables.get("MASTER_PORT") or _FIRST_PORT + step % _PORTS
    return Placement(
        world_size=tasks,
        rank=int(variables["SLURM_PROCID"]),
        local_rank=int(variables["SLURM_LOCALID"]),
        rendezvous=f"tcp://{host}:{port}",
    )


def _first_host(hosts: str) -> str:
    """Return the first name in one of SLURM's lists of hosts.

    >>> _first_host("rack[2-3]-gpu[07,09-12],login1")
    'rack2-gpu07'
    """
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", hosts).partition(",")[0]
