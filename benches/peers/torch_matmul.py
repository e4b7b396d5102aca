"""Times cuBLAS in f16 or PyTorch's int4 product by the method of benches/matmul/gpu.rs.

usage: torch_matmul.py f16|int4 SIZE ROWS...
"""

import sys
from collections.abc import Callable
from statistics import median

import torch

SAMPLES = 7
COLD_BYTES = 400_000_000
GROUP = 128

Product = Callable[[], torch.Tensor]


def f16(size: int, rows: int) -> Product:
    inputs, weight = (torch.randn(count, size, device="cuda", dtype=torch.float16) for count in (rows, size))
    return lambda: torch.nn.functional.linear(inputs, weight)


def int4(size: int, rows: int) -> Product:
    inputs = torch.randn(rows, size, device="cuda", dtype=torch.bfloat16)
    codes = torch.randint(256, (size, size // 2), device="cuda", dtype=torch.uint8)
    weight = torch._convert_weight_to_int4pack(codes, 8)
    scales_and_zeros = torch.rand(size // GROUP, size, 2, device="cuda", dtype=torch.bfloat16)
    return lambda: torch._weight_int4pack_mm(inputs, weight, GROUP, scales_and_zeros)


def micros(products: list[Product]) -> float:
    products[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for product in products:
            product()
    samples = []
    for _ in range(SAMPLES):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(1e3 * start.elapsed_time(end) / len(products))
    return median(samples)


if __name__ == "__main__":
    (make, bits), size = {"f16": (f16, 16), "int4": (int4, 4)}[sys.argv[1]], int(sys.argv[2])
    copies = min(1000, COLD_BYTES // (size * size * bits // 8) + 1)
    times = (f"micros_{rows}={micros([make(size, int(rows)) for _ in range(copies)]):.1f}" for rows in sys.argv[3:])
    print(*times)
