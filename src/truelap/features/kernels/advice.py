"""What to do about each limit of a kernel."""

from truelap.features.kernels.rules import Diagnosis
from truelap.trace.library_kernels import is_a_librarys, is_a_product
from truelap.trace.limits import COMPUTE_CEILINGS, MEMORY_CEILINGS, Limit
from truelap.trace.occupancy import OccupancyCap

_FEWER_BYTES = "move fewer bytes: fuse it with its neighbours, or use a narrower dtype"
_FEWER_FLOPS = "do less arithmetic, or use a narrower dtype"
_LESS_WORK = dict.fromkeys(MEMORY_CEILINGS, _FEWER_BYTES)
_LESS_WORK |= dict.fromkeys(COMPUTE_CEILINGS, _FEWER_FLOPS)
_LESS_WORK[Limit.FP64] = "use float32, if that is precise enough"
_LESS_WORK |= dict.fromkeys(
    (Limit.L1, Limit.SHARED_MEMORY),
    "keep values in registers to use them again, as larger tiles do, or load wider ones",
)
_LESS_WORK[Limit.L2] = f"use values again within a block, as larger tiles do, or {_FEWER_BYTES}"
_LESS_WORK |= dict.fromkeys(
    (Limit.INTEGER, Limit.ISSUE),
    "run fewer instructions: give a thread several values, and simplify its indexing",
)
_LESS_WORK[Limit.SPECIAL_FUNCTIONS] = "use fewer exponentials, divisions and conversions"
_ON_THE_GPU = "Keep the data on the GPU, and copy it to or from the host in one piece."
_FOR_A_PRODUCT = "Pad the sizes to multiples of 8, so that the library can load wide values."
_FOR_A_LIBRARYS_KERNEL = {
    Limit.HOST_MEMORY: _ON_THE_GPU,
    Limit.UNEVEN_BLOCKS: "Try other sizes, or rows and segments of more equal length.",
    Limit.UNCOALESCED: "Give the operator tensors with the same layout, and have it work along "
    "their last dimension. If it takes indices, sort them.",
    Limit.ATOMICS: "Give it fewer repeated indices, or sort them and sum each segment.",
    Limit.LATENCY: "Give the operator more to do side by side, or fuse it with torch.compile.",
    Limit.LAYOUT: "Convert the model and its input with .to(memory_format=torch.channels_last).",
    Limit.TOO_SHORT: "Fuse it with its neighbours, as torch.compile does, or use a larger batch.",
    Limit.FEW_BLOCKS: "Give the operator more to do side by side, such as a larger batch.",
    Limit.PARTIAL_WAVE: "Try slightly other sizes, so that the last blocks fill the GPU.",
}
_FOR_AN_OWN_KERNEL = {
    Limit.HOST_MEMORY: _ON_THE_GPU,
    Limit.UNEVEN_BLOCKS: "Share the work out evenly: split the longest blocks into several.",
    Limit.TOO_SHORT: "Fuse it with its neighbours, or give each launch more work.",
    Limit.FEW_BLOCKS: "Split the work into more blocks: several for each multiprocessor.",
    Limit.PARTIAL_WAVE: "Launch a multiple of the multiprocessors' number, or many smaller blocks.",
    Limit.PARTIAL_WARPS: "Make the block's size a multiple of 32.",
    Limit.LOCAL_MEMORY: "Give each thread fewer values to hold (in Triton, more warps or a smaller "
    "block), and index a thread's arrays only with constants.",
    Limit.UNCOALESCED: "Have neighbouring threads read and write neighbouring addresses. To "
    "transpose, go through a tile of shared memory.",
    Limit.BANK_CONFLICTS: "Pad each row of the shared array by one element, or swizzle its index. "
    "In Triton, try other block sizes.",
    Limit.ATOMICS: "Sum within each warp and block first, and use one atomic for a block.",
    Limit.DIVERGENCE: "Have a warp's threads take the same branches, or give the work to all 32.",
    Limit.ACCIDENTAL_FLOAT64: "Use float32 constants and functions, such as 0.5f and expf.",
    Limit.LATENCY: "Keep more loads in flight: several independent values for each thread, wider "
    "loads, or more warps.",
}
_FOR_MORE_WARPS: dict[object, str] = {
    OccupancyCap.REGISTERS: "Use fewer registers, with smaller tiles or __launch_bounds__.",
    OccupancyCap.SHARED_MEMORY: "Use less shared memory for a block, or give a block more threads.",
}
_FOR_TENSOR_CORES: dict[object, str] = {
    "off": 'Allow TF32 with torch.set_float32_matmul_precision("high") or, for convolutions, '
    "torch.backends.cudnn.allow_tf32 = True; or use bfloat16.",
    "allowed": "TF32 is allowed, but the library does not use it for these shapes. Try sizes that "
    "are multiples of 8, channels-last, or torch.backends.cudnn.benchmark = True.",
}


def remedy(diagnosis: Diagnosis, kernel_name: str) -> str:
    limit, evidence = diagnosis.limit, diagnosis.evidence
    if diagnosis.is_done:
        return f"This kernel is done. To gain more, {_LESS_WORK[limit]}."
    if "times_needed" in evidence:
        return "Read each value once: keep it in registers or shared memory, or use larger tiles."
    if limit in _LESS_WORK:
        return f"To gain more, {_LESS_WORK[limit]}."
    if limit == Limit.NO_TENSOR_CORES:
        return _FOR_TENSOR_CORES[evidence["tf32"]]
    if limit == Limit.LOW_OCCUPANCY:
        return _FOR_MORE_WARPS.get(evidence["cap"], "Give a block more threads.")
    if limit == Limit.UNCOALESCED and is_a_product(kernel_name):
        return _FOR_A_PRODUCT
    return (_FOR_A_LIBRARYS_KERNEL if is_a_librarys(kernel_name) else _FOR_AN_OWN_KERNEL)[limit]
