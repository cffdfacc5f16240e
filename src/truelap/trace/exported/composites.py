"""The common operators that only call others, for when there is no PyTorch to ask."""

_NAMES = """
adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d batch_norm _batch_norm_impl_index
chunk clip concat concatenate contiguous conv1d conv2d
conv3d conv_transpose1d conv_transpose2d conv_transpose3d cosine_similarity cross_entropy_loss
divide dropout dropout_ einsum embedding_backward embedding_bag expand_as feature_dropout flatten
gather_backward grid_sampler group_norm gru gru_cell hstack index_select_backward instance_norm
is_nonzero item kl_div l1_loss layer_norm linalg_norm linear log_softmax lstm lstm_cell matmul
max_pool1d max_pool2d max_pool3d movedim multiply narrow nll_loss nll_loss2d nll_loss_nd one_hot
outer pad pin_memory prelu relu6 repeat_interleave reshape reshape_as rms_norm
scaled_dot_product_attention _scaled_dot_product_attention_math softmax square swapaxes tensordot
tile to true_divide type_as unflatten value_selecting_reduction_backward
view_as vstack
"""
COMPOSITES = frozenset(f"aten::{name}" for name in _NAMES.split())
