"""Rank and world size under torchrun or SLURM. A single process does not import torch."""

import atexit
import os
from dataclasses import dataclass
from typing import Any

from sfod_lava.errors import InputError


@dataclass(frozen=True)
class DistributedContext:
    """The processes of one data-parallel training, and this process's rank among them."""

    rank: int = 0
    size: int = 1  # the number of processes
    node_count: int = 1

    @staticmethod
    def read_environment() -> "DistributedContext":
        """Return the context that the environment variables of torchrun or SLURM describe, or else that of a single
        process.
        """
        variables = os.environ
        if "TORCHELASTIC_RUN_ID" in variables:
            return DistributedContext(
                int(variables["RANK"]), int(variables["WORLD_SIZE"]), int(variables["GROUP_WORLD_SIZE"])
            )
        if "SLURM_STEP_NUM_TASKS" in variables:  # set by srun, but not for the commands of a batch script
            return DistributedContext(
                int(variables["SLURM_PROCID"]),
                int(variables["SLURM_STEP_NUM_TASKS"]),
                int(variables["SLURM_STEP_NUM_NODES"]),
            )
        return DistributedContext()

    def create_cluster_environment(self) -> Any:
        """Return Lightning's `ClusterEnvironment` for these processes.

        Lightning's own detection ignores an interactive SLURM job, and requeues any other.
        """
        from lightning.fabric.plugins import environments

        if self.size == 1:
            return environments.LightningEnvironment()
        if self.size % self.node_count:
            raise InputError(
                f"{self.size} processes do not divide evenly among {self.node_count} nodes; start as many on each"
            )
        if environments.TorchElasticEnvironment.detect():
            return environments.TorchElasticEnvironment()
        if "SLURM_NTASKS_PER_NODE" not in os.environ:
            raise InputError("SLURM_NTASKS_PER_NODE is not set, and Lightning needs it; give SLURM --ntasks-per-node")
        return environments.SLURMEnvironment(auto_requeue=False)

    def connect_processes(self, device: str) -> None:
        """Initialise `torch.distributed` for `device` ("cpu" or "gpu"), if not yet done. Lightning reuses it."""
        if self.size == 1:
            return
        import torch

        if torch.distributed.is_initialized():
            return
        use_gpu = device == "gpu" and torch.cuda.is_available()
        cluster = self.create_cluster_environment()
        os.environ["MASTER_ADDR"] = cluster.main_address
        os.environ["MASTER_PORT"] = str(cluster.main_port)
        if use_gpu:
            torch.cuda.set_device(cluster.local_rank() % torch.cuda.device_count())
        torch.distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if use_gpu else "gloo", rank=self.rank, world_size=self.size
        )
        atexit.register(torch.distributed.destroy_process_group)

    def gather_objects[Item](self, local_item: Item) -> list[Item]:
        """Return the `local_item` of every process, ordered by rank. Blocks until all processes have called it."""
        if self.size == 1:
            return [local_item]
        import torch

        items: list[Any] = [None] * self.size
        torch.distributed.all_gather_object(items, local_item)
        return items

    def list_local_batches(self, sample_count: int, batch_size: int) -> list[slice]:
        """Return the slices of the samples for this process. Batches are assigned to the ranks round-robin."""
        return [
            slice(start, start + batch_size)
            for start in range(self.rank * batch_size, sample_count, self.size * batch_size)
        ]

    def gather_batch_results[Item](self, local_results: list[Item]) -> list[Item]:
        """Return the results of all processes in batch order, given one result for each of `list_local_batches`."""
        shards = self.gather_objects(local_results)
        batch_count = sum(map(len, shards))
        return [shards[index % self.size][index // self.size] for index in range(batch_count)]
