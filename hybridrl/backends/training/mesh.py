"""The process groups of a parallel layout."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from hybridrl.core.errors import StopRequested
from hybridrl.core.layout import ParallelDims


class Mesh:
    """Each attribute is this rank's group along one direction. Plain FSDP has the first two."""

    blocks: DeviceMesh
    """Shards each block: data x sequence."""
    root: DeviceMesh
    """Shards the embedding and the head: all of a stage's ranks in one replica."""
    tensor: DeviceMesh
    sequence: DeviceMesh
    tokens: DeviceMesh
    """Divides one micro-batch's loss tokens: sequence x tensor."""
    experts: DeviceMesh
    """`root` again, as "expert" x the "fsdp" ranks that shard the same experts."""
    replicas: DeviceMesh
    pipeline: Any
    ends: Any
    """The first and the last stage, which both hold a tied embedding."""

    def __init__(
        self, layout: ParallelDims, device: torch.device, timeout_s: float, world: Any
    ) -> None:
        self.layout = layout
        self.stage = 0
        self.reports = dist.get_rank() % (layout.sequence * layout.tensor) == 0
        """Whether this rank speaks for those of its stage that have the same rows."""
        if layout == ParallelDims():
            self.blocks = self.root = DeviceMesh.from_group(world, device.type)
            return
        sizes = {
            "replicas": layout.replicas,
            "pipeline": layout.pipeline,
            "data": layout.data(world.size()) // layout.replicas,
            "sequence": layout.sequence,
            "tensor": layout.tensor,
        }
        mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        # PyTorch has no public way to reshape a mesh, or to set the timeout of its groups.
        self.blocks = mesh["data", "sequence"]._flatten("blocks")  # noqa: SLF001
        self.root = mesh["data", "sequence", "tensor"]._flatten("root")  # noqa: SLF001
        self.tokens = mesh["sequence", "tensor"]._flatten("tokens")  # noqa: SLF001
        self.tensor, self.sequence = mesh["tensor"], mesh["sequence"]
        self.replicas, self.stage = mesh["replicas"], mesh.get_local_rank("pipeline")
        fsdp = self.root.size() // layout.expert
        self.experts = self.root._unflatten(0, (fsdp, layout.expert), ("fsdp", "expert"))  # noqa: SLF001
        # A new group has PyTorch's default timeout, whatever the world's is.
        timeout = timedelta(seconds=timeout_s)
        for each in (mesh, self.blocks, self.root, self.tokens, self.experts):
            for group in each.get_all_groups():
                dist.distributed_c10d._set_pg_timeout(timeout, group)  # noqa: SLF001
        if layout.pipeline > 1:
            self._connect_stages(mesh.mesh.movedim(1, -1).flatten(0, -2).tolist(), device, timeout)

    def _connect_stages(
        self, pipelines: list[list[int]], device: torch.device, timeout: timedelta
    ) -> None:
        # A schedule pairs batched sends with single receives. Only a group that is bound to its
        # device gives both kinds the same NCCL communicator.
        bound = device if device.type == "cuda" else None
        for ranks in pipelines:
            stages = dist.new_group(ranks, timeout, device_id=bound)
            ends = dist.new_group([ranks[0], ranks[-1]], timeout)
            if dist.get_rank() in ranks:
                self.pipeline, self.ends = stages, ends


def mesh_of(layout: ParallelDims, device: torch.device, timeout_s: float) -> Mesh:
    """Give the mesh that a process's models share, since each NCCL communicator takes memory."""
    make = Mesh if layout == ParallelDims() else _shared
    return make(layout, device, timeout_s, dist.group.WORLD)


_shared = functools.cache(Mesh)


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor, which shares its memory."""
    # The public `to_local` goes through autograd, and gives another tensor object.
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor  # noqa: SLF001


def all_reduce_max(value: int) -> int:
    """Take the maximum over all ranks, on the host so that it never waits for a GPU's queue."""
    most = torch.tensor(int(value))
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)


def stop_if(should_stop: Callable[[], bool] | None) -> None:
    """Raise StopRequested on all ranks if `should_stop` says so on any."""
    if should_stop and all_reduce_max(should_stop()):
        raise StopRequested("The pass was abandoned.")
