"""Whether a model's weights fit beside those that are loaded already."""

from pathlib import Path

import psutil
import torch

from deconiep_lm_eval.models.causal_lm import CausalLM

# The rest is for passes over the items, and for the second copy that loading may make.
_SHARE_OF_FREE = 1 / 3
# psutil sees the host's memory, not a container's. These are the limit and the use, in cgroups 2 and 1.
_CGROUPS = (("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"))


def has_room_for(lm: CausalLM) -> bool:
    """False wherever that cannot be told, as for a model that is spread over devices."""
    size = lm.weights_bytes
    return size is not None and size <= _SHARE_OF_FREE * free_bytes(lm.device)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    free = [psutil.virtual_memory().available]
    for names in _CGROUPS:
        files = [Path("/sys/fs/cgroup", name) for name in names]
        if all(map(Path.exists, files)) and (limit := files[0].read_text().strip()).isdigit():
            free.append(int(limit) - int(files[1].read_text()))
    return min(free) if device.type == "cpu" else 0
