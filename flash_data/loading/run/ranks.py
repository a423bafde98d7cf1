"""Which rank a loader is, and whom it can talk to."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch.distributed as dist

from flash_data.loading.run.peers import distributed


class Ranks(NamedTuple):
    """`members` are the global ranks that share the source, or None where there is nobody to talk to."""

    rank: int
    world_size: int
    members: tuple[int, ...] | None


def find_ranks(rank: int | None, world_size: int | None, group: Any) -> Ranks:
    own = Ranks(0, 1, None)
    if distributed():
        members = tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
        own = Ranks(dist.get_rank(group), len(members), members if len(members) > 1 else None)
    elif rank is None and world_size not in (None, 1):
        raise ValueError("Without a process group, pass rank= together with world_size=.")
    world_size = own.world_size if world_size is None else world_size
    if rank is None:
        rank = 0 if world_size == 1 else own.rank
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1, but is {rank} of {world_size}.")
    if world_size != own.world_size:
        return Ranks(rank, world_size, None)
    if rank != own.rank:
        raise ValueError(f"This process is rank {own.rank} of its group, not {rank}. Leave rank= out.")
    return own
