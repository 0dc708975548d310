"""`xcompat search`, for developers."""

from typing import Annotated, Optional

import typer

from xcompat.cli.console import JsonOption, exit_if_disabled, print_json

_FAMILY = "attention, convolution, grid_sample, batch_norm, rnn, all, or huge (up to 40 GB a job)."
_FIRST = "The number of the first call, to repeat a hit."
_SECONDS = "Draw no more calls after this time."
_STOCK = "Test torch alone, without routes and guards."


def search(
    family: Annotated[str, typer.Option(metavar="NAME", help=_FAMILY)] = "all",
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed draws the same calls.")] = 0,
    calls: Annotated[int, typer.Option(min=1, metavar="N", help="How many calls to draw.")] = 500,
    first: Annotated[int, typer.Option(min=0, metavar="N", help=_FIRST)] = 0,
    seconds: Annotated[Optional[float], typer.Option(min=1, metavar="S", help=_SECONDS)] = None,
    device: Annotated[Optional[str], typer.Option(metavar="D", help="cpu, cuda:0, ...")] = None,
    stock: Annotated[bool, typer.Option("--stock", help=_STOCK)] = False,
    jobs: Annotated[int, typer.Option(min=1, max=64, metavar="N", help="Workers to run side by side.")] = 1,
    as_json: JsonOption = False,
) -> None:
    """For developers: draw unusual but valid calls and compare every backend with float64.

    These calls can access memory illegally, which may reset a display. Exits with 1 if one goes wrong.
    """
    from xcompat.probing.results import BROKEN
    from xcompat.records import to_json
    from xcompat.search import running
    from xcompat.text import printable, say

    def show(hit: running.Hit) -> None:
        line = f"#{hit.number} {hit.backend} {hit.status} [{', '.join(hit.edges)}] {hit.call.describe()}: {hit.detail}"
        say(line) if as_json else print(printable(line), flush=True)

    exit_if_disabled()
    numbers = range(first, first + calls)
    tally = running.search(
        family, seed, numbers, seconds, device=device, guarded=not stock, jobs=jobs, on_hit=show
    )
    found = BROKEN & tally.statuses.keys()
    if as_json:
        print_json(to_json(tally))
    else:
        counts = ", ".join(f"{count} {status}" for status, count in tally.statuses.most_common()) or "none"
        reached = f" of {calls} in the time given" if tally.calls < calls else ""
        print(f"Calls: {tally.calls}{reached}. Results, one for each backend of each call: {counts}.")
        print("Some went wrong: see above." if found else "None went wrong.")
    raise typer.Exit(1 if found else 0)
