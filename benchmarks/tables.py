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
        "Memory / fastest peer": f"{ours.peak_bytes / peer.peak_bytes:.2f}" if ours.peak_bytes else "-",
    }


def draw(suites, path):
    """`suites` has each suite's speed-ups, by workload."""
    import matplotlib.pyplot as plt

    height = 0.3 * max(map(len, suites.values())) + 1.2
    figure = plt.figure(figsize=(4.8 * len(suites), height), layout="constrained")
    for axes, (suite, gains) in zip(figure.subplots(1, len(suites), sharex=True, squeeze=False)[0], suites.items()):
        names = sorted(gains, key=gains.get)
        axes.bar_label(axes.barh(names, [gains[name] for name in names]), fmt=" %.2fx")
        axes.axvline(1, color="black", linewidth=1)
        axes.set_title(f"{suite}: {statistics.geometric_mean(gains.values()):.2f}x")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("stepfn's speed over the fastest peer's")
    figure.savefig(path, dpi=110)
