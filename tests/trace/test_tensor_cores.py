"""Kernels' names as real profiles have them; some are cut short after what matters."""

import pytest

from truelap.trace.tensor_cores import slow_float32_share

FLOAT32 = "ampere_sgemm_128x64_tn"
TF32 = "sm90_xmma_gemm_f32f32_tf32f32_f32_tn_n_tilesize256x128x32_warpgroupsize2x1x1"
HOPPER = {"cuda:0": {"capability": "9.0"}}

SLOW = [
    FLOAT32,
    "void cutlass::Kernel2<cutlass_80_simt_sgemm_256x128_8x4_nn_align1>(Params)",
    "sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize128x128x8_stage3_warpsize2x2x1_ffma_aligna4",
    "cutlass3x_sm100_simt_sgemm_f32_f32_f32_f32_f32_64x64x16_1x1x1_3_tnn_align1_bias_f32_relu",
    "void magma_sgemmEx_kernel<float, float, float, false, true, 6, 4, 6, 3, 4>(int)",
    "void sgemm_largek_lds64<true, false, 5, 5, 4, 4, 4, 34>(float*)",
    "_5x_cudnn_ampere_scudnn_128x64_relu_xregs_large_nn_v1",
    "_5x_cudnn_ampere_scudnn_winograd_128x128_ldg1_ldg4_relu_tile148n_nt_v1",
    "sm80_xmma_fprop_implicit_gemm_f32f32_f32f32_f32_nchwkcrs_nchw_tilesize32x32x8_stage3"
    "_warpsize1x2x1_g1_ffma_aligna4_alignc4_execute_kernel__5x_cudnn",
    "void implicit_convolve_sgemm<float, float, 1024, 5, 5, 3, 3, 3, 1, false, false, true>(int)",
    "void precomputed_convolve_sgemm<float, 512, 6, 7, 4, 3, 5, 1, false>(int)",
    "void cudnn::detail::dgrad_engine<float, 512, 6, 5, 3, 3, 3, false>(int)",
    "void wgrad_alg0_engine_NHWC<float, 128, 5, 5, 3, 3, 3, false, 512>(int)",
]
OTHERS = [
    TF32,
    "void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_128x128_32x3_nn_align4>(Params)",
    "sm80_xmma_gemm_f32f32_tf32f32_f32_tn_n_tilesize128x128x32_stage3_warpsize2x2x1_tensor16x8x8",
    "sm86_xmma_fprop_implicit_gemm_tf32f32_tf32f32_f32_nhwckrsc",
    "cutlass3x_sm100_tensorop_s128x64x8tf32gemm_f32_f32_f32_f32_f32_128x64x32_0_tnn_align4_2sm",
    "nvjet_sss_tf32_128x256_TNT",
    "nvjet_sm90_hsh_256x128_64x4_1x2_h_bz_coopA_NNT",
    "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_stages_32x5_tn",
    # These use no tensor cores, but are not float32.
    "_5x_cudnn_ampere_fp16_scudnn_fp16_128x64_relu_medium_nn_v1",
    "void precomputed_convolve_sgemm<__nv_bfloat16, 128, 6, 7, 3, 3, 5, 1, false>(int)",
    "void implicit_convolve_sgemm<__nv_bfloat16, __nv_bfloat16, 128, 6, 7, 3, 3, 5, 1>(int)",
    "void magma_sgemmEx_kernel<float, __nv_bfloat16, __nv_bfloat16>(int)",
    # A user's own kernel, which no setting would change.
    "my_sgemm_tiled(float const*, float const*, float*)",
]


@pytest.mark.parametrize("name", SLOW + OTHERS)
def test_only_the_libraries_float32_kernels_without_tensor_cores_count(name):
    assert slow_float32_share([(name, 0.5)], 1.0, HOPPER) == (0.5 if name in SLOW else None)


@pytest.mark.parametrize(
    ("capability", "share"), [("7.5", None), ("8.0", 0.5), ("8.9", 0.5), ("12.0", 0.5)]
)
def test_the_gpu_must_have_tf32(capability, share):
    gpus = {"cuda:0": {"capability": capability}}
    assert slow_float32_share([(FLOAT32, 0.5)], 1.0, gpus) == share


def test_a_small_share_or_an_unknown_gpu_is_not_reported():
    assert slow_float32_share([(FLOAT32, 0.2), (TF32, 0.8)], 1.0, HOPPER) is None
    assert slow_float32_share([(FLOAT32, 0.5)], 1.0, {"cuda:0": {"name": "A"}}) is None
