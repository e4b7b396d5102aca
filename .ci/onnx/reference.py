"""Writes token ids with the float model's output for them, and prints that model's path."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"

file = hf_hub_download(MODEL, "onnx/model.onnx")
tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
tokenizer.no_padding()
ids = np.array([tokenizer.encode("A cat sits on the mat.").ids])
inputs = dict(input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
states = onnxruntime.InferenceSession(file).run(None, inputs)[0]
Path(sys.argv[1]).write_text(json.dumps([ids[0].tolist(), states.ravel().tolist()]))
print(file)
