"""Exports a network of timm's or Whisper's encoder to ONNX Runtime's int8, and times it as the examples do."""

# mypy: disable-error-code="import-not-found"
import argparse
import time
from collections.abc import Iterable
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime
from safetensors.numpy import load_file, save_file

SIDE = 224
# scikit-image's own photographs. Calibration sees none of those that are measured.
MEASURED = ("chelsea", "coffee")
CALIBRATED = ("astronaut", "rocket", "hubble_deep_field", "immunohistochemistry")


def crops(names: Iterable[str], count: int) -> np.ndarray:
    from skimage import data

    rng, found = np.random.default_rng(0), []
    for image in (getattr(data, name)() for name in names):
        for _ in range(count):
            top, left = (rng.integers(length - SIDE) for length in image.shape[:2])
            found.append(image[top : top + SIDE, left : left + SIDE] / 255)
    normal = (np.stack(found) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(normal.transpose(0, 3, 1, 2), np.float32)


def vowels() -> np.ndarray:
    """Half a minute of a voice-like sound, whose pitch and loudness wander."""
    seconds = np.arange(30 * 16000) / 16000
    phase = np.cumsum(140 + 40 * np.sin(2.3 * seconds)) * 2 * np.pi / 16000
    voice = sum(np.sin(n * phase) * np.sin(n * 0.4 + 5 * seconds) ** 2 / n for n in range(1, 25))
    return 0.1 * voice * np.sin(7 * seconds) ** 2 + np.random.default_rng(0).normal(0, 1e-3, seconds.shape)


def export(model: str, folder: Path) -> None:
    """Writes the int8 model, and for each batch size a file with an input and PyTorch's output."""
    import timm
    import torch
    import transformers
    from onnxruntime import quantization as q

    is_speech = "whisper" in model
    if is_speech:
        network = transformers.WhisperModel.from_pretrained(model, attn_implementation="eager").encoder
        features = transformers.WhisperFeatureExtractor.from_pretrained(model)
        inputs = [features(vowels(), sampling_rate=16000, return_tensors="np").input_features]
    else:
        network = timm.create_model(f"hf_hub:{model}", pretrained=True)
        inputs = [crops(MEASURED, 4)[:batch] for batch in (1, 8)]
    network.eval().requires_grad_(False)
    folder.mkdir(parents=True, exist_ok=True)
    for one in inputs:
        output = network(torch.from_numpy(one))
        output = output.last_hidden_state if is_speech else output
        save_file({"input": one, "output": output.numpy()}, folder / f"{len(one)}.safetensors")
    floats, fused, integers = (folder / f"{name}.onnx" for name in ("f32", "fused", "int8"))
    axes = None if is_speech else {"input": {0: "batch"}}
    sample = (torch.from_numpy(inputs[0]),)
    torch.onnx.export(network, sample, floats, input_names=["input"], dynamic_axes=axes, opset_version=17, dynamo=False)
    # ONNX Runtime's manual asks for seven bits on x86 without VNNI, where sums of eight overflow.
    flags = Path("/proc/cpuinfo").read_text()
    weights = {"per_channel": True, "reduce_range": "avx2" in flags and "vnni" not in flags}
    if is_speech:
        q.quantize_dynamic(floats, integers, op_types_to_quantize=["MatMul"], **weights)
        return

    class Reader:
        batches = iter(crops(CALIBRATED, 4))

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(({"input": image[None]} for image in self.batches), None)

    q.quant_pre_process(floats, fused, skip_symbolic_shape=True)
    q.quantize_static(fused, integers, Reader(), activation_type=q.QuantType.QUInt8, **weights)


def bench(file: Path, threads: int) -> str:
    options, tensors = onnxruntime.SessionOptions(), load_file(file)
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file.with_name("int8.onnx"), options)
    inputs, expected = {"input": tensors["input"]}, tensors["output"]
    error = np.square(session.run(None, inputs)[0] - expected).sum() / np.square(expected).sum()
    times: list[float] = []
    begun = time.perf_counter()
    while len(times) < 9 or time.perf_counter() - begun < 2:
        start = time.perf_counter()
        session.run(None, inputs)
        times.append(time.perf_counter() - start)
    return f"millis={1e3 * median(times):.3f} error={error:.3e} version={onnxruntime.__version__}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--export", nargs=2, metavar=("MODEL", "FOLDER"))
    parser.add_argument("--bench", type=Path, metavar="FILE")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    if args.export:
        export(args.export[0], Path(args.export[1]))
    else:
        print(bench(args.bench, args.threads))
