"""Writes the tables that GGUF's and bitsandbytes' formats are defined by.

usage: make_tables.py BITSANDBYTES_FIXTURE
needs: gguf, numpy, safetensors
"""

import sys
from pathlib import Path

import numpy as np
from gguf import quants
from safetensors.numpy import load_file

HERE = Path(__file__).parent

# An entry is 16 bits: the rank of each of its values among the levels, the first one lowest.
for name in "IQ1_S IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S".split():
    codec = getattr(quants, name)
    codec.init_grid()
    entries = codec.grid.reshape(codec.grid_shape)
    ranks = np.searchsorted(np.unique(entries), entries)
    shifts = np.arange(0, 16, 16 // entries.shape[1])
    (ranks << shifts).sum(axis=1).astype("<u2").tofile(HERE / f"codebook/tables/{name.lower()}.bin")
    print(name, "has the levels", np.unique(entries))

load_file(sys.argv[1])["nf4_double.weight.nested_quant_map"].astype("<f4").tofile(HERE / "absmax/dynamic.bin")
