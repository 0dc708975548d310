"""A card's architecture from its name in a log, which is in lower case without white space."""

from __future__ import annotations

import re

from xcompat.detection import gpus

_NVIDIA = {
    "sm_120": r"rtx50[5-9]0|rtxpro\d000",
    "sm_89": r"rtx40[5-9]0|nvidial4",
    "sm_86": r"rtx30[5-9]0|rtxa\d000",
    "sm_75": r"rtx20[6-8]0|gtx16[356]0|teslat4",
    "sm_70": r"teslav100|titanv",
    "sm_61": r"gtx?10[3-8]0|teslap40?|quadrop\d{3}",
    "sm_52": r"gtx9[5-8]0|teslam[46]0",
}
# A laptop's RX 6800M or RX 6700S is another chip than the desktop card.
_RADEON = re.compile(r"rx(\d{4})(?![ms\d])|radeon(?:\(tm\))?(\d{3}m|\d{4}s)|(r9700)")


def architecture_of(text: str) -> str | None:
    if named := _RADEON.search(text):
        model = named[named.lastindex or 0]
        for name in (model, model[:2] + "00"):  # An RX 6750 is an RX 6700.
            for entry in gpus.table().amd:
                if name in re.split(r"\W+", entry.products.lower()):
                    return entry.id
        return None
    return next((name for name, pattern in _NVIDIA.items() if re.search(pattern, text)), None)
