"""Why do a host timer, CUDA events and torch.utils.benchmark give different answers?"""

from models import ready, resnet50
from torch import nn

import truelap

for name, network in (("Conv2d(3, 256, 5)", nn.Conv2d(3, 256, 5)), ("ResNet-50", resnet50())):
    model, image = ready(network)
    print(truelap.methods(model, image, name=f"{name} on 1x3x224x224"), end="\n\n")
