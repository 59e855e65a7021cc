"""Results, as lines while the benchmark runs and as a Markdown table at its end."""

from dataclasses import astuple, dataclass, fields
from statistics import median

from process import Run

MIB = 2**20


@dataclass(frozen=True)
class Side:
    name: str
    runs: list[Run]

    @property
    def seconds(self) -> float:
        return median(run.seconds for run in self.runs)

    @property
    def engine_seconds(self) -> float:
        """Without the start of Python, where there is one."""
        return median(run.engine_seconds or run.seconds for run in self.runs)

    @property
    def peak_bytes(self) -> float:
        return median(run.peak_bytes for run in self.runs)

    @property
    def cost(self) -> str:
        return f"{self.seconds:.3f} s, {self.peak_bytes / MIB:,.0f} MiB"

    def __str__(self) -> str:
        return f"{self.name}: {self.cost}"


@dataclass(frozen=True)
class Row:
    workload: str
    lithify: str
    against: str
    result: str
    target: str

    def __str__(self) -> str:
        return f"{self.workload}: {self.result} (target: {self.target})"


def compared(workload: str, ours: Side, peers: list[Side], target: str, *more: str) -> Row:
    """Our side against the fastest of the peers."""
    peer = min(peers, key=lambda side: side.seconds, default=None)
    if peer is None:
        return Row(workload, ours.cost, "no peer", "; ".join(more), target)
    ratios = (
        f"{peer.seconds / ours.seconds:.2f}x as fast "
        f"({peer.engine_seconds / ours.seconds:.2f}x without Python's start), "
        f"in {ours.peak_bytes / peer.peak_bytes:.2f} of the memory"
    )
    return Row(workload, ours.cost, str(peer), "; ".join([ratios, *more]), target)


def table(rows: list[Row]) -> str:
    names = tuple(field.name for field in fields(Row))
    lines = [names, ("---",) * len(names), *map(astuple, rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def note(text: str) -> None:
    print(f"   {text}", flush=True)
