"""Which rank of which job a process is, and where it runs, without naming any machine."""

import hashlib
import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_RANK_AND_SIZE_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)
# These have the same values in all ranks of a job, on any node.
_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID")


class Identity(NamedTuple):
    rank: int
    size: int
    job: str  # a hash of `_JOB_VARIABLES`
    node: str  # a hash of the host's name and boot id


def from_environment() -> Identity | None:
    for names in _RANK_AND_SIZE_VARIABLES:
        with suppress(KeyError, ValueError):
            rank, size = (int(os.environ[name]) for name in names)
            if 0 <= rank < size:
                return identity(rank, size)
    return None


def identity(rank: int, size: int) -> Identity:
    node = platform.node()
    with suppress(OSError):  # the boot id also keeps the host's name from being guessed
        node += Path("/proc/sys/kernel/random/boot_id").read_text()
    job = " ".join(os.environ.get(name, "") for name in _JOB_VARIABLES)
    return Identity(rank, size, token(job), token(node))


def token(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:10]
