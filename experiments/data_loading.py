"""The time and memory of loading many rows, as a part of the benchmark. Linux only."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.csv
import pyarrow.parquet

# Linux keeps a parent's peak across a fork, so the child reads its own record.
_LOAD = """
import sys, time, rljax.data
started = time.perf_counter()
rows = rljax.data.load(sys.argv[1])
peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
print(f"{len(rows):,} | {time.perf_counter() - started:.1f} | {int(peak) / 2**20:.2f}")
"""


def write(folder: Path, count: int) -> list[Path]:
    story = "A shop has {} boxes of pens, and sells {} of them, one at a time. " * 3
    rows = [
        {"question": story.format(*range(n, n + 6)), "answer": str(n), "level": n % 5}
        for n in range(count)
    ]
    files = [folder / f"{count}.{ending}" for ending in ("jsonl", "csv", "parquet")]
    files[0].write_text("".join(json.dumps(row) + "\n" for row in rows))
    pyarrow.csv.write_csv(table := pyarrow.Table.from_pylist(rows), files[1])
    pyarrow.parquet.write_table(table, files[2])
    return files


def report(most_rows: int) -> None:
    print("| format | rows | seconds | peak GiB |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for count in (most_rows // 10, most_rows):
            for file in write(Path(folder), count):
                figures = subprocess.check_output([sys.executable, "-c", _LOAD, file], text=True)
                print(f"| {file.suffix[1:]} | {figures.strip()} |", flush=True)
