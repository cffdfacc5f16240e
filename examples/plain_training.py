"""A training script with nothing tuned, for `truelap optimize`. Its argument counts the steps."""

import sys

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
width, batch, side = (128, 64, 64) if device == "cuda" else (16, 16, 32)
blocks = [
    (nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 1, 1)) for _ in range(3)
]
model = nn.Sequential(
    nn.Conv2d(3, width, 3, padding=1),
    *(layer for block in blocks for layer in block),
    *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)),
).to(device)
optimizer = torch.optim.AdamW(model.parameters())
batches = [(torch.randn(batch, 3, side, side), torch.randint(10, (batch,))) for _ in range(4)]

for step in range(int(sys.argv[1]) if sys.argv[1:] else 200):
    images, labels = (tensor.to(device) for tensor in batches[step % 4])
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    last = loss.item()
print(f"last loss {last:.3f}")
