import pytest
from hypothesis import given
from hypothesis import strategies as st

from truelap.trace.kernel_table import demangle, shorten


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("triton_poi_fused_add_0", "triton_poi_fused_add_0"),
        ("copy host to device", "copy host to device"),
        ("scale(float*, int)", "scale"),
        ("void at::native::(anonymous namespace)::softmax<float, 4>(float*)", "softmax"),
        (
            "void at::native::elementwise_kernel<128, 2, at::native::gpu_kernel_impl_nocast<"
            "at::native::CUDAFunctor_add<float> >(at::TensorIteratorBase&)::{lambda(int)#1}>(int)",
            "elementwise_kernel<CUDAFunctor_add>",
        ),
        (
            "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float, "
            "at::native::MeanOps<float> > >(int)",
            "reduce_kernel<MeanOps>",
        ),
        ("std::enable_if<!(false), void>::type internal::gemvx::kernel<int>(int)", "gemvx::kernel"),
    ],
)
def test_short_names(name, short):
    assert shorten(name) == short


def test_demangling():
    assert demangle("_ZN2ns5scaleIfEEvPT_") == "void ns::scale<float>(float*)"
    assert [demangle(name) for name in ("f", "_Zbroken")] == ["f", "_Zbroken"]


@given(st.text("ab<>():, _Z", min_size=1))
def test_no_name_is_lost(name):
    assert shorten(demangle(name))
