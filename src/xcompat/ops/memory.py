"""How much room the card has."""

import torch

_ROOM_FOR_A_LIBRARY = 512 << 20
"""With less than this free, a library's refusal is more likely about memory than about the call."""
_LEAST_SPARE = 16 << 20


def card_is_full(device: torch.device, needed: int = 0) -> bool:
    free, total = torch.cuda.mem_get_info(device)
    share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)
    room = min(_ROOM_FOR_A_LIBRARY, total // 8)  # Integrated graphics may report only 512 MiB in all.
    return bool(min(free, share * total - torch.cuda.memory_reserved(device)) < room + needed)


def spare_bytes(device: torch.device, most: int) -> int:
    """Half of what is free, up to `most`. It is a power of two, so that it seldom changes between runs."""
    if torch.cuda.is_current_stream_capturing():  # The graph will run with other memory free.
        return most
    free = torch.cuda.mem_get_info(device)[0]
    if free < 2 * most:  # These two are slow to read.
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return min(most, max(1 << free.bit_length() >> 2, _LEAST_SPARE))
