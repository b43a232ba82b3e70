"""Shapes on which the GPU's backend is compared with the plain one, interpreted and on a GPU."""

import torch

from testing.models import tiny_model
from tests.workers.rank.ranks import make_setup
from workers.rank.attention.checks import check_backend
from workers.rank.cuda.device import CudaDevice
from workers.rank.models.rope import rotations

DECODES = tuple((end - 1, 1) for end in (1, 2, 63, 64, 65, 256, 257, 1100))
PREFILLS = ((0, 5), (0, 2), (40, 9))
CASES = {
    # family, heads, KV heads, head size, page size, window
    "smollm2": ("llama", 9, 3, 64, 16, None),
    "qwen3": ("qwen3", 8, 2, 128, 16, None),
    "granite": ("granite", 4, 1, 64, 16, None),
    "no-groups": ("llama", 2, 2, 16, 1, None),
    "wide-group": ("qwen3", 20, 1, 24, 5, None),
    "wide-head": ("llama", 2, 1, 256, 256, None),
    "short-window": ("mistral", 4, 2, 80, 3, 7),
    "long-window": ("mistral", 7, 1, 32, 64, 600),
}


def case_device(name, dtype):
    family, heads, kv_heads, dim, page_size, window = CASES[name]
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": dim}
    model = tiny_model(family, num_hidden_layers=1, sliding_window=window, **shape)
    setup = make_setup(model, device="cuda", dtype=dtype, page_size=page_size, max_model_len=2048)
    return CudaDevice(setup)


@torch.inference_mode()
def check_case(name, dtype, spans=DECODES + PREFILLS):
    from workers.rank.cuda.attention import CudaAttention

    device = case_device(name, dtype)
    check_backend(
        CudaAttention, device, rotations(device.setup.config, 2048).to(device.where), spans
    )
