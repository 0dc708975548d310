"""The keys that stand for one stack, and so share its routes and findings.

A key takes paths as they are spelled, and all of PYTHONPATH, because that is quick enough for a warm start.
Each key is noted once, as the file IDENTITY-KEY.json, under an identity that takes longer to work out.
"""

import os

from xcompat.detection.fingerprint import stack_fingerprint
from xcompat.detection.loaded import app_loaded_libraries
from xcompat.detection.places import canonical, package_folder
from xcompat.store import cache, plans, reports
from xcompat.variables import users_environment

_FOLDER = "aliases"


def _resolved(value: str) -> list[str]:
    return [canonical(part) if os.path.isabs(part) else part for part in value.split(os.pathsep)]


def _identity() -> str:
    variables, files = reports.surroundings(users_environment(), app_loaded_libraries())
    triton = package_folder("triton")  # Some routes need it, and it may come through PYTHONPATH.
    return reports.key_of(
        stack_fingerprint(spell=canonical),
        {name: _resolved(value) for name, value in variables.items()},
        {canonical(path): digest for path, digest in files.items()},
        triton and canonical(triton),
    )


def aliases(stack: str) -> list[str]:
    """`stack`, then the other keys under which the same stack has been started."""
    noted = [file.stem.partition("-")[::2] for file in cache.files(_FOLDER)]
    identities = {identity for identity, key in noted if key == stack}
    is_new = not identities and stack == reports.stack_key()
    identities |= {_identity()} if is_new else set()
    others = [key for identity, key in noted if identity in identities and key != stack]
    if is_new and cache.store(_FOLDER, f"{identities.pop()}-{stack}.json", {}):
        for key in others:  # Their plans lack what an earlier release has stored under this key.
            for plan in cache.files(plans.FOLDER, key):
                cache.remove(plans.FOLDER, plan.name)
    return [stack, *others]


def current_keys() -> list[str]:
    return aliases(reports.stack_key())
