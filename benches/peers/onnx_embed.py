"""all-MiniLM-L6-v2 on ONNX Runtime, with the embed example's commands and its method of timing."""

import argparse
import json
import time
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
VOCABULARY = 30522


def embed(session: onnxruntime.InferenceSession, ids: np.ndarray) -> np.ndarray:
    inputs = dict(input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
    sums = session.run(None, inputs)[0].sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def bench(session: onnxruntime.InferenceSession, batch: int, tokens: int) -> float:
    ids = (np.arange(batch * tokens) * 7919 % VOCABULARY).reshape(batch, tokens)
    embed(session, ids)
    times, begun = [], time.perf_counter()
    while len(times) < 9 or time.perf_counter() - begun < 2:
        start = time.perf_counter()
        embed(session, ids)
        times.append(time.perf_counter() - start)
    return 1e3 * median(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--float", action="store_true", help="the f32 model in place of the int8 one")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--bench", metavar="BATCHxTOKENS")
    parser.add_argument("--vectors", type=Path)
    parser.add_argument("texts", nargs="*")
    args = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = args.threads
    file = hf_hub_download(MODEL, "onnx/model.onnx" if args.float else "onnx/model_quantized.onnx")
    model = onnxruntime.InferenceSession(file, options)
    if args.bench:
        print(f"millis={bench(model, *map(int, args.bench.split('x'))):.3f} version={onnxruntime.__version__}")
    else:
        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        tokenizer.no_padding()
        vectors = [embed(model, np.array([tokenizer.encode(text).ids]))[0].tolist() for text in args.texts]
        args.vectors.write_text(json.dumps(vectors))
