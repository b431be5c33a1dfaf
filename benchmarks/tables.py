"""Printing the results, and drawing them."""

import statistics
from typing import NamedTuple

from tabulate import tabulate

from .measure import Entry


class Result(NamedTuple):
    workload: str
    entries: list[Entry]
    floor: float | None

    @property
    def ours(self):
        return self.entries[0]

    @property
    def fastest(self):
        return min((entry for entry in self.entries if "stepfn" not in entry.name), key=lambda entry: entry.median)

    @property
    def compiled(self):
        """The first peer to compile: only the loss, and with nothing of it in Dynamo's memory."""
        return next(entry for entry in self.entries if entry.name.startswith("torch.compile"))

    @property
    def gain(self):
        return self.fastest.median / self.ours.median


def table(rows):
    return tabulate(rows, "keys", "github", disable_numparse=True)


def details(result):
    rows = [
        {
            "Recipe": entry.name,
            "Median µs": f"{entry.median * 1e6:,.0f}",
            "Spread": f"{entry.spread:.0%}",
            "Time / stepfn": f"{entry.median / result.ours.median:.2f}",
            "Compile s": f"{entry.compile_seconds:.1f}",
            "Peak MB": f"{entry.peak_bytes / 1e6:.2f}" if entry.peak_bytes else "-",
        }
        for entry in result.entries
    ]
    largest = sorted(result.ours.shares.items(), key=lambda item: -item[1])[:5]
    profile = ", ".join(f"{name} {share:.0%}" for name, share in largest)
    return f"\n{result.workload}: {result.gain:.2f}x the fastest peer. {profile}\n\n{table(rows)}"


def summary(results):
    gain = statistics.geometric_mean(result.gain for result in results)
    return f"\n{table(map(_summary_row, results))}\n\nGeometric mean: {gain:.2f}x"


def _summary_row(result):
    ours, peer, compiled = result.ours, result.fastest, result.compiled
    saved, extra = peer.median - ours.median, max(ours.compile_seconds - peer.compile_seconds, 0)
    return {
        "Workload": result.workload,
        "stepfn ms": f"{ours.median * 1e3:.3g}",
        "Fastest peer": peer.name,
        "Peer ms": f"{peer.median * 1e3:.3g}",
        "Speed-up": f"{result.gain:.2f}",
        "Floor ms": f"{result.floor * 1e3:.3g}" if result.floor else "-",
        "Time / floor": f"{ours.median / result.floor:.1f}" if result.floor else "-",
        "Compile s": f"{ours.compile_seconds:.0f}",
        "Compiled peer s": f"{compiled.compile_seconds:.0f}",
        "Calls to repay": f"{extra / saved:,.0f}" if saved > 0 else "never",
        "Memory / compiled peer": f"{ours.peak_bytes / compiled.peak_bytes:.2f}" if ours.peak_bytes else "-",
    }


def draw(results, path):
    import matplotlib.pyplot as plt

    results = sorted(results, key=lambda result: result.gain)
    axes = plt.figure(figsize=(6, 0.3 * len(results) + 1), layout="constrained").add_subplot()
    axes.bar_label(axes.barh([item.workload for item in results], [item.gain for item in results]), fmt=" %.2fx")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("stepfn's speed over the fastest peer's")
    axes.spines[["top", "right"]].set_visible(False)
    plt.savefig(path, dpi=110)
