"""ShuffleNetV2 needs a fifth of AlexNet's arithmetic. Why is it slower on a GPU?"""

from models import alexnet, ready, shufflenet_v2

import truelap

for build in (alexnet, shufflenet_v2):
    model, image = ready(build())
    print(truelap.bench(model, image, name=build.__name__, explain=True), end="\n\n")
