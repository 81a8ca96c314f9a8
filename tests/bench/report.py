"""The table that a benchmark run ends with."""
import sys


def figure(value):
    """Three significant digits, and never an exponent."""
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:#.3g}"


class Report:
    def __init__(self):
        self.rows = []
        self.notes = []

    def add(self, work, ours, theirs, result, target, met):
        """All but the last are text. `met` is None where the row has no target."""
        verdict = {True: "met", False: "**missed**", None: ""}[met]
        self.rows.append((work, ours, theirs, result, target, verdict))
        print(" | ".join(self.rows[-1]), file=sys.stderr, flush=True)

    def ratio(self, work, ours, peer, theirs, unit, times=None, higher_is_better=False):
        """A row whose target is to be so many times better than the peer."""
        ratio = ours / theirs if higher_is_better else theirs / ours
        self.add(work, f"{figure(ours)} {unit}", f"{peer}: {figure(theirs)} {unit}",
                 f"{figure(ratio)}x", f"{times}x" if times else "",
                 ratio >= times if times else None)

    def note(self, text):
        self.notes.append(text)

    def print(self):
        heading = ("Work", "gpuprov", "Peer", "Result", "Target", "")
        for row in (heading, ("---",) * len(heading), *self.rows):
            print("| " + " | ".join(row) + " |")
        print("", *self.notes, sep="\n")
