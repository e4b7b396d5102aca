"""The train example's task and networks in PyTorch, with torchao's quantization-aware training."""

# mypy: disable-error-code="import-not-found,misc"
import argparse
import copy
import time
from statistics import median

import torch
from torch import Tensor, nn
from torchao.quantization import quantize_
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

CLASSES, LENGTH, WIDTH, BATCH, NOISE = 64, 8, 64, 64, 3.0


class Convolution(nn.Module):
    """As a linear layer over windows, since `quantize_` takes no convolution."""

    def __init__(self) -> None:
        super().__init__()
        self.filters = nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        windows = nn.functional.pad(x, (0, 0, 1, 1)).unfold(1, 3, 1).flatten(2)
        return torch.relu(self.filters(windows))


class Block(nn.Module):
    """Burn's encoder layer. PyTorch's own hides its projections from torchao."""

    def __init__(self) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.output = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (own(x).unflatten(2, (2, -1)).transpose(1, 2) for own in self.projections)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value)
        x = self.first(x + self.output(mixed.transpose(1, 2).flatten(2)))
        x = self.second(x + self.mlp(x))
        return x


class Network(nn.Module):
    def __init__(self, transformer: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(*(Block() if transformer else Convolution() for _ in range(2)))
        self.last = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.last(self.body(x).mean(1))
        return scores


def batch(patterns: Tensor, size: int) -> tuple[Tensor, Tensor]:
    labels = torch.randint(CLASSES, (size,))
    return patterns[labels] / NOISE + torch.randn(size, LENGTH, WIDTH), labels


def train(model: nn.Module, patterns: Tensor, steps: int, rate: float) -> float:
    """Gives the median time of a step, in milliseconds."""
    optimizer, times = torch.optim.Adam(model.parameters(), eps=1e-5), []
    for step in range(steps):
        (x, labels), start = batch(patterns, BATCH), time.perf_counter()
        optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(model(x), labels))
        optimizer.step()
        times.append(1e3 * (time.perf_counter() - start))
    return median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=2)
    parser.add_argument("--transformer", action="store_true")
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()
    torch.manual_seed(0)
    patterns = torch.randn(CLASSES, LENGTH, WIDTH)
    x, labels = batch(patterns, 4096)

    def accuracy(model: nn.Module) -> str:
        with torch.no_grad():
            return f"{(model(x).argmax(1) == labels).float().mean():.3f}"

    floats = Network(args.transformer)
    float_millis = train(floats, patterns, args.steps, 3e-3)
    model = copy.deepcopy(floats)
    weights = IntxFakeQuantizeConfig(getattr(torch, f"int{args.bits}"), group_size=64, is_symmetric=False)
    quantize_(model, QATConfig(weight_config=weights, step="prepare"))
    rounded = accuracy(model)
    trainable_millis = train(model, patterns, args.steps // 2, 1e-3)
    print(f"float={accuracy(floats)} rounded={rounded} trained={accuracy(model)}", end=" ")
    print(f"float_millis={float_millis:.2f} trainable_millis={trainable_millis:.2f}")


if __name__ == "__main__":
    main()
