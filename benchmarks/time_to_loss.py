"""The whole `train` process by the wall clock, and its held-out loss, on three seeds.

    python benchmarks/time_to_loss.py TEXT [OPTIONS OF train ...]

The first run is given an empty shader cache (on NVIDIA and Mesa), and the others reuse it. The time of a
step is the mean from the first evaluation on, and includes the evaluations and the saves.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def main(arguments: list[str]) -> None:
    print("| Seed | Driver's cache | Seconds | Held-out loss | ms a step |\n| --- | --- | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"__GL_SHADER_DISK_CACHE_PATH": scratch, "MESA_SHADER_CACHE_DIR": scratch}
        for seed, cache in ((1, "cold"), (1, "warm"), (2, "warm"), (3, "warm")):
            folder = Path(scratch, f"{cache}-{seed}")
            command = [
                sys.executable,
                "-m",
                "nanogpt_gpu",
                "train",
                *arguments,
                f"--seed={seed}",
                f"--out-dir={folder}",
            ]
            start = time.perf_counter()
            finished = subprocess.run(command, env=environment, capture_output=True, text=True)
            seconds = time.perf_counter() - start
            if finished.returncode:
                sys.exit(finished.stderr)
            metrics = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
            scored = [entry for entry in metrics if "val_loss" in entry]
            loss = min(entry["val_loss"] for entry in scored)
            first, last = scored[0] if len(scored) > 1 else {"step": 0, "seconds": 0}, scored[-1]
            step = (last["seconds"] - first["seconds"]) / (last["step"] - first["step"])
            print(f"| {seed} | {cache} | {seconds:.1f} | {loss:.4f} | {step * 1e3:.2f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
