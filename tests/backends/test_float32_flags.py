"""PyTorch's two styles of TF32 flag. Each case has a fork to itself: some changes last for good."""

import pytest

from tests.helpers import run_python

pytestmark = pytest.mark.slow

CHECKS = """
import itertools, os, pickle, torch
from torch import backends
from truelap.backends.pytorch import modes

matmul, cudnn = backends.cuda.matmul, backends.cudnn
OLD = {  # with whether matmuls and convolutions then use TF32
    "pass": (False, True),
    "torch.set_float32_matmul_precision('high')": (True, True),
    "torch.set_float32_matmul_precision('medium')": (True, True),
    "matmul.allow_tf32 = True; cudnn.allow_tf32 = False": (True, False),
    "torch.set_float32_matmul_precision('high'); matmul.allow_tf32 = False": (False, True),
}
NEW = {
    "matmul.fp32_precision = 'tf32'": (True, True),
    "backends.fp32_precision = 'tf32'": (True, True),
    "cudnn.conv.fp32_precision = 'ieee'": (False, False),
    "matmul.allow_tf32 = True; matmul.fp32_precision = 'ieee'": (False, True),
    "cudnn.allow_tf32 = False; cudnn.fp32_precision = 'tf32'": (True, True),
}
has_new = hasattr(backends, "fp32_precision")

def answer(getter):
    try:
        return eval(getter)
    except RuntimeError:
        return "raises"

def old_getters():
    getters = "matmul.allow_tf32", "cudnn.allow_tf32", "torch.get_float32_matmul_precision()"
    return list(map(answer, getters))

def uses_tf32():
    return modes.allows_tf32(False), modes.allows_tf32(True)

def behaviour():
    '''What the getters say now, and after each later change that flags may inherit.'''
    holders = "backends", "cudnn", "matmul", "cudnn.conv", "backends.mkldnn.matmul"
    seen = [old_getters(), uses_tf32()]
    for parent, value in itertools.product(holders[:2] * has_new, ("none", "ieee", "tf32")):
        eval(parent).fp32_precision = value
        seen += old_getters(), [eval(holder).fp32_precision for holder in holders]
    return seen

def forked(setting, function):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            exec(setting)
            os.write(writing, pickle.dumps(function()))
        except BaseException as error:
            os.write(writing, pickle.dumps(repr(error)))
        os._exit(0)
    os.waitpid(child, 0)
    return pickle.loads(os.read(reading, 1 << 16))

def inside():
    before = old_getters()
    with modes.without_tf32():
        raising = [a == "raises" != b for a, b in zip(old_getters(), before)]
        still_on = [a for a in old_getters() if a in (True, "high", "medium")]
        return uses_tf32(), any(raising), still_on

def afterwards():
    try:
        with modes.without_tf32(), modes.without_tf32():
            raise KeyError
    except KeyError:
        return behaviour()

for setting, expected in (OLD | NEW if has_new else OLD).items():
    def check(got, wanted):
        assert got == wanted, (setting, got, wanted)

    check(forked(setting, uses_tf32), expected)
    check(forked(setting, inside), ((False, False), False, []))
    usual, flags = forked(setting, behaviour), forked(setting, modes.global_flags)
    assert isinstance(usual, list), usual
    check(forked(setting, afterwards), usual)
    carried = forked("pass", lambda: modes.set_global_flags(flags) or behaviour())
    if "raises" in usual[0][:2]:  # an old flag that cannot be read is not carried
        carried, usual = carried[1::2], usual[1::2]
    check(carried, usual)
    print("checked")
"""


def test_tf32_is_seen_switched_off_put_back_and_carried_to_another_process():
    assert run_python(CHECKS).count("checked") in (5, 10)
