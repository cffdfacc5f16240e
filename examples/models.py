"""Three well-known image classifiers with random weights, so that the examples need only PyTorch.

AlexNet (Krizhevsky, 2014), ShuffleNetV2 1.0x (Ma et al., 2018) and ResNet-50 (He et al., 2016).
"""

import torch
from torch import nn


def ready(model: nn.Module) -> tuple[nn.Module, torch.Tensor]:
    """The model set up for inference on the best device, and one image for it."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return model.to(device).eval().requires_grad_(False), torch.randn(1, 3, 224, 224, device=device)


def alexnet() -> nn.Module:
    layers, width = [], 3
    for out, kernel, stride, pooled in (
        (64, 11, 4, True),
        (192, 5, 1, True),
        (384, 3, 1, False),
        (256, 3, 1, False),
        (256, 3, 1, True),
    ):
        layers += [nn.Conv2d(width, out, kernel, stride, min(2, kernel // 2)), nn.ReLU(True)]
        layers += [nn.MaxPool2d(3, 2)] * pooled
        width = out
    dense = nn.Linear(9216, 4096), nn.ReLU(True), nn.Linear(4096, 4096), nn.ReLU(True)
    return nn.Sequential(*layers, nn.Flatten(), *dense, nn.Linear(4096, 1000))


def shufflenet_v2() -> nn.Module:
    layers, width = [_conv(3, 24, 3, 2), nn.MaxPool2d(3, 2, 1)], 24
    for out, units in ((116, 4), (232, 8), (464, 4)):
        layers += [_ShuffleUnit(width, out), *(_ShuffleUnit(out, out) for _ in range(units - 1))]
        width = out
    return nn.Sequential(*layers, _conv(width, 1024, 1), *_head(1024))


def resnet50() -> nn.Module:
    layers, width = [_conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for out, blocks, stride in ((256, 3, 1), (512, 4, 2), (1024, 6, 2), (2048, 3, 2)):
        layers.append(_Bottleneck(width, out, stride))
        layers += [_Bottleneck(out, out, 1) for _ in range(blocks - 1)]
        width = out
    return nn.Sequential(*layers, *_head(width))


def _conv(
    width: int, out: int, kernel: int, stride: int = 1, groups: int = 1, relu: bool = True
) -> nn.Module:
    convolution = nn.Conv2d(width, out, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out), *[nn.ReLU(True)] * relu)


def _head(width: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]


class _ShuffleUnit(nn.Module):
    def __init__(self, width: int, out: int) -> None:
        super().__init__()
        half, self.shrinks = out // 2, width != out
        if self.shrinks:
            self.left = nn.Sequential(
                _conv(width, width, 3, 2, width, False), _conv(width, half, 1)
            )
        self.right = nn.Sequential(
            _conv(width if self.shrinks else half, half, 1),
            _conv(half, half, 3, 1 + self.shrinks, half, False),
            _conv(half, half, 1),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        left, right = (self.left(x), x) if self.shrinks else x.chunk(2, 1)
        joined = torch.cat((left, self.right(right)), 1)
        return joined.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


class _Bottleneck(nn.Module):
    def __init__(self, width: int, out: int, stride: int) -> None:
        super().__init__()
        narrow = out // 4
        self.body = nn.Sequential(
            _conv(width, narrow, 1),
            _conv(narrow, narrow, 3, stride),
            _conv(narrow, out, 1, relu=False),
        )
        self.skip = nn.Identity() if width == out else _conv(width, out, 1, stride, relu=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x).add_(self.skip(x)).relu_()
