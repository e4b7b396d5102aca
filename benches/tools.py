"""What the comparison scripts share: building both sides, and reading their figures."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent


def output(command: list, quiet: bool = True, **options) -> str:
    stderr = subprocess.PIPE if quiet else None
    done = subprocess.run(map(str, command), stdout=subprocess.PIPE, stderr=stderr, text=True, **options)
    if done.returncode:
        sys.exit(f"{done.stderr or ''}{command[0]} failed with status {done.returncode}")
    return done.stdout


def peer(script: str, *arguments: str) -> Path:
    """The folder that one of the scripts in peers/ makes."""
    return Path(output([HERE / "peers" / script, *arguments], quiet=False).strip())


def build(kind: str, name: str) -> str:
    """The path of the program, an example or a benchmark, built for release."""
    command = ["cargo", "build", "--release", "-pburn-quant", "-pburn-quant-cli", f"--{kind}", name, "--message-format=json-render-diagnostics"]
    messages = map(json.loads, output(command, quiet=False, cwd=HERE.parent).splitlines())
    return next(message["executable"] for message in messages if message.get("executable"))


def figures(command: list, **options) -> dict:
    """The key=value pairs on a command's last line."""
    return dict(pair.split("=", 1) for pair in output(command, **options).splitlines()[-1].split())


def in_turns(rounds: int, first, second) -> tuple:
    """The median of each side's figures, and the median of their ratios."""
    pairs = [(first(), second()) for _ in range(rounds)]
    return *map(median, zip(*pairs)), median(a / b for a, b in pairs)


def vectors(command: list, texts: list[str]) -> list[list[float]]:
    """The embeddings that a command gives."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "vectors.json"
        output([*command, "--vectors", file, "--", *texts])
        return json.loads(file.read_text())


def cosines(units: list[list[float]], others: list[list[float]]) -> list[float]:
    return [sum(a * b for a, b in zip(*pair, strict=True)) for pair in zip(units, others, strict=True)]
