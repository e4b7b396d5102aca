"""Runs our program and llama.cpp's."""

import json
import os
import subprocess
from pathlib import Path

LLAMA_CPP = Path(os.environ["LLAMA_CPP"])
MODELS = LLAMA_CPP.parent / "src/models"


class Refused(Exception):
    """The program gave an error, and did not crash."""


def run(program: Path, *arguments: object) -> str:
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    if done.returncode == 1:
        raise Refused(done.stderr)
    assert done.returncode == 0, done.stderr
    return done.stdout


def burn_quant(*arguments: object) -> str:
    return run(Path(os.environ["BURN_QUANT"]), *arguments)


def prompt_for(model: Path, text: str) -> tuple[str, list[int]]:
    prompt = json.loads(burn_quant("prompt", "--model", model, "--", text))
    return prompt["text"], prompt["tokens"]
