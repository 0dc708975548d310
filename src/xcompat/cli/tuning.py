"""What tuning changed, before and after."""

from rich.console import Console

from xcompat.text import listing
from xcompat.tuning.measuring import Cost, Tuning


def _cost(cost: Cost) -> str:
    memory = f", {cost.peak_bytes / (1 << 20):.0f} MiB" if cost.peak_bytes else ""
    new_shape = f", a new shape {cost.new_shape_seconds * 1e3:.3g} ms" if cost.new_shape_seconds else ""
    return f"{cost.route}: {cost.seconds * 1e3:.3g} ms a call{new_shape}{memory}"


def print_tuning(console: Console, tuning: Tuning) -> None:
    changed = [row for row in tuning.rows if row.after.route != row.before.route]
    for row in changed:
        console.print(f"{row.op} in {row.dtype} on {row.device}, for calls like {row.sizes}", style="bold")
        console.print(f"  before  {_cost(row.before)}")
        gain = row.before.seconds / row.after.seconds
        console.print(f"  after   {_cost(row.after)} ({gain:.1f} times as fast)")
    console.print(
        f"Timed {len(tuning.rows)} kinds of call; {len(changed) or 'none'} of them had a clearly faster route."
    )
    if changed:
        console.print("These routes apply from the next start on this stack.")
        console.print("`xcompat tune --reset` forgets them.")
    for row in (each for each in tuning.rows if each.disagreeing):
        console.print(
            f"{row.op} in {row.dtype} at {row.sizes}: {listing(row.disagreeing)} and {row.before.route}, the route "
            "in use, disagree, so one of them is wrong. `xcompat check -- COMMAND` finds out which.",
            style="bold",
        )
    if tuning.unmeasured:
        console.print(f"{tuning.unmeasured} more had only one route, or did not fit in memory.")
    if tuning.out_of_time:
        console.print(f"Time ran out before {tuning.out_of_time} more. A larger --budget reaches them.")
