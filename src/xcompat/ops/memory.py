"""How much room the card has."""

import torch

_ROOM_FOR_A_LIBRARY = 512 << 20
"""With less than this free, a library's refusal is more likely about memory than about the call."""


def card_is_full(device: torch.device, needed: int = 0) -> bool:
    free, total = torch.cuda.mem_get_info(device)
    share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)
    room = min(_ROOM_FOR_A_LIBRARY, total // 8)  # Integrated graphics may report only 512 MiB in all.
    return bool(min(free, share * total - torch.cuda.memory_reserved(device)) < room + needed)
