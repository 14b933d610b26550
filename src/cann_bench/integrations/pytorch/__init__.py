"""PyTorch's own attention on our kernels. Importing this registers the flash attention implementation "cann_bench"."""

from torch.nn.attention import register_flash_attention_impl

from cann_bench.integrations.pytorch.activation import Activation, activate

__all__ = ["Activation", "activate"]

register_flash_attention_impl("cann_bench", register_fn=activate)
