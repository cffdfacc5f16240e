"""Check a_i = sum_j (p - a_j)^2 exp(x_i + y_j) on every device, from NumPy and PyTorch inputs.

On a GPU, NumPy's arrays become CuPy's. It writes reduction-numpy.png and reduction-torch.png.
"""

import numpy as np
import torch

import truelap


def reduction(p, a, x, y):
    exp = torch.exp if torch.is_tensor(x) else np.exp
    return ((p - a) ** 2 * exp(x[:, None] + y)).sum(1)


def from_numpy():
    normal = np.random.default_rng(0).standard_normal
    return reduction, tuple(normal(s, np.float32) for s in (1, (5000, 1), (3000, 3), (5000, 3)))


def from_torch():
    return reduction, tuple(map(torch.from_numpy, from_numpy()[1]))


if __name__ == "__main__":
    for name, (fn, args) in (("numpy", from_numpy()), ("torch", from_torch())):
        result = truelap.verify(fn, *args, name=f"reduction, from {name}")
        print(result, end="\n\n")
        result.plot(f"reduction-{name}.png")
