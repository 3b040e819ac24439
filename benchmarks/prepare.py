"""`raysegda prepare gta` on GTA-sized frames: images per second, shard size and peak memory.

    python benchmarks/prepare.py [--sample FOLDER] [COUNT ...]

The frames are links to a few files: those in FOLDER's images/ and labels/, or generated ones.
Memory is that of the command and all of Ray's processes, with shared pages counted once.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import inputs
import psutil


def family_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return sum(p.memory_full_info().pss for p in [process, *process.children(recursive=True)])
    return 0


def measure(sample: Path, count: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        src, out = Path(folder, "src"), Path(folder, "out")
        for kind in ("images", "labels"):
            (src / kind).mkdir(parents=True)
            files = sorted((sample.resolve() / kind).iterdir())
            for number in range(count):
                (src / kind / f"{number:05d}.png").symlink_to(files[number % len(files)])
        command = [sys.executable, "-m", "raysegda", "prepare", "gta", src, out]
        start, peak = time.perf_counter(), 0
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peak = max(peak, family_bytes(process))
                time.sleep(0.5)
        seconds = time.perf_counter() - start
        if process.returncode:
            raise RuntimeError("prepare failed")
        source, shards = (sum(p.stat().st_size for p in f.rglob("*.p*")) / 1e9 for f in (src, out))
    cells = (
        f"{count:,}",
        f"{seconds:.0f}",
        f"{count / seconds:.1f}",
        f"{source:.2f}",
        f"{shards:.2f}",
    )
    return f"| {' | '.join(cells)} | {peak / 1e9:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=Path)
    parser.add_argument("counts", nargs="*", type=int, default=[200, 2000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not options.sample:
            inputs.write_frames(Path(folder), 4, (1914, 1052))
        print("| Frames | Seconds | Images/s | Source GB | Shards GB | Peak GB |")
        for count in options.counts:
            print(measure(options.sample or Path(folder), count), flush=True)


if __name__ == "__main__":
    main()
