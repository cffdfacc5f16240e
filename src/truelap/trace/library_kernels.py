"""What the names of cuBLAS's, cuDNN's and PyTorch's kernels say, in plain words."""

import re
from functools import lru_cache

# Parts of the names of the kernels of PyTorch, of its compiler, and of the libraries that it calls.
_LIBRARIES = re.compile(
    r"\b(at|at_cuda_detail|c10|cub|thrust|cudnn|cublas\w*|cusparse|cutlass|internal)::"
    r"|cudnn|cublas|cutlass|nvjet|xmma|magma|nccl|pytorch_flash|fmha_|_fft|fft_|fft2d"
    r"|\b(ampere|turing|volta|maxwell|hopper|sm\d+)_|gemv\w*<|gemmk1|gemmSN|splitKreduce|\bdot_kernel<"
    r"|reduce_1Block|convolve|[dw]grad|winograd|nchwToNhwc|nhwcToNchw|nhwcAddPadding|RNN|LSTM|GRU"
    r"|anonymous namespace|\btriton_(poi|red|per|tem|for|spl|mm|bmm|conv)"
    r"|trsm|conv2d_"
)
_LAYOUTS = {
    "nchwToNhwc": "conversion to channels-last",
    "nhwcToNchw": "conversion from channels-last",
}
# In each table, the first pattern that matches decides.
_HELPERS = {
    **_LAYOUTS,
    r"\bbn_fw_": "batch norm",
    r"\bbn_bw_": "batch norm, backward",
    r"splitKreduce": "sum of a matmul's parts",
    r"(flash|fmha|sdpa)\w*(bwd|bprop|cutlassB)": "attention, backward",
    r"(flash|fmha|sdpa)\w*(fwd|fprop|cutlassF)": "attention",
    r"\bgemv\w*(<|::|_kernel)": "matrix by vector",
}
_PRODUCTS = {
    r"wgrad(_implicit|_optimized|_analytic|_alg\d)": "convolution's weight gradient",
    r"dgrad(_implicit|_optimized|_analytic|_engine)": "convolution's input gradient",
    r"fprop(_implicit|_optimized|_analytic)|convolve_sgemm|_scudnn_": "convolution",
    r"nvjet_|xmma_gemm|(volta|turing|ampere|cutlass|magma)\w*gemm": "matmul",
}
_INPUT_DTYPES = {
    r"int8|i8i8|_[is]8_|i\d+gemm": "int8",
    r"e4m3|e5m2": "float8",
    r"bf16|bfloat16|nvjet_(sm\d+_)?t": "bfloat16",
    r"f16|fp16|__half|_h\d*gemm|nvjet_(sm\d+_)?h": "float16",
    r"tf32|tensorop_s168[48]gemm_\d": "TF32",
    r"f64|_d\d*gemm|<double": "float64",
    r"_f32f32_f32f32|_sgemm_|_scudnn_|<float": "float32",
}
_UNITS = {
    r"tensorop|tensor\d|warpgroup|tf32|[hsdi](884|1688|16816)|nvjet_(sm\d+_)?[ht]": "tensor cores",
    r"simt|ffma|sgemm|_scudnn_|grad\w*_engine": "no tensor cores",
}


@lru_cache(maxsize=4096)
def is_a_librarys(name: str) -> bool:
    return bool(_LIBRARIES.search(name))


def is_a_product(name: str) -> bool:
    """Whether it is a library's matmul or convolution."""
    return bool(_first_match(_PRODUCTS, name))


@lru_cache(maxsize=4096)
def converts_layout(name: str) -> bool:
    return bool(_first_match(_LAYOUTS, name))


@lru_cache(maxsize=4096)
def describe(name: str) -> str | None:
    """Such as "float32 matmul, no tensor cores". None for a name that is plain, or not known."""
    own = name.replace("(anonymous namespace)", "").partition("(")[0]  # without its parameters
    if name.startswith("_Z") or not is_a_librarys(name):  # a mangled name has no words
        return None
    if helper := _first_match(_HELPERS, own):
        return helper
    if not (product := _first_match(_PRODUCTS, own)):
        return None
    what = " ".join(filter(None, (_first_match(_INPUT_DTYPES, own), product)))
    return ", ".join(filter(None, (what, _first_match(_UNITS, own))))


def _first_match(words: dict[str, str], name: str) -> str | None:
    return next((words[pattern] for pattern in words if re.search(pattern, name)), None)
