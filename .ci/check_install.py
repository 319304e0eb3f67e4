"""Install the package into a new environment outside the checkout. There it must train, sample and pass `selftest`.

python .ci/check_install.py ".[fast]"
python .ci/check_install.py dist/NAME.whl --device software --kernels portable --ops matmul attention
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

PACKAGE = Path(__file__).resolve().parents[1] / "nanogpt_gpu"
SMALL_RUN = ["--n-layer=1", "--n-head=2", "--n-embd=32", "--block-size=32", "--batch-size=4", "--max-iters=20"]
PROMPT = "The value"


def run(*command: str | Path, folder: Path | None = None) -> str:
    print("$", *command, flush=True)
    # PYTHONPATH could stand in for what the install lacks.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"PYTHONUTF8": "1"}
    result = subprocess.run(command, cwd=folder, env=variables, stdout=subprocess.PIPE, encoding="utf-8")
    print(result.stdout, end="", flush=True)
    if result.returncode:
        sys.exit(f"That failed, with status {result.returncode}.")
    return result.stdout


def files_in(package: Path) -> set[Path]:
    files = (path.relative_to(package) for path in package.rglob("*") if path.is_file())
    return {path for path in files if "__pycache__" not in path.parts}


def check(options: argparse.Namespace, folder: Path) -> None:
    environment = folder / "environment"
    venv.create(environment, with_pip=True, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", vars={"base": environment})
    scripts, installed = Path(paths["scripts"]), Path(paths["purelib"]) / PACKAGE.name
    run(scripts / "python", "-m", "pip", "install", "--quiet", "--no-compile", options.requirement)
    if different := files_in(installed) ^ files_in(PACKAGE):
        sys.exit(f"In only one of the install and the checkout: {', '.join(sorted(map(str, different)))}")

    def command(*arguments: str) -> str:
        return run(scripts / "nanogpt-gpu", *arguments, "--device", options.device, folder=folder)

    if options.kernels and f"{options.kernels} kernels" not in command("devices").partition("Using")[2].split("\n")[0]:
        sys.exit(f"The {options.kernels} kernels were not chosen.")
    command("train", *SMALL_RUN)
    sample = command("sample", "--start", PROMPT, "--max-new-tokens=40")
    if not sample.startswith(PROMPT) or len(sample) < len(PROMPT) + 40:
        sys.exit("The sample does not continue its prompt.")
    command("selftest", *options.ops)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("requirement", help="what pip is given: a folder, a wheel, an sdist or a git URL")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--kernels", choices=["matrix", "portable"], help="fail unless this set is the one chosen")
    parser.add_argument("--ops", nargs="+", default=[], help="have selftest check only these")
    with TemporaryDirectory() as folder:
        check(parser.parse_args(), Path(folder))
    print("The install works.")
