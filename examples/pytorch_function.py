"""A fused activation and its gradient, as a PyTorch custom op. On a GPU, launches join PyTorch's current stream."""

import math

import torch

import gridwork as gw
from gridwork.interop.torch import custom_op


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@gw.kernel
def forward_kernel(out, gate, up):
    for i in gw.grid.range(out.size):  # `flat` takes any rank and strides.
        out.flat[i] = gate.flat[i] * sigmoid(gate.flat[i]) * up.flat[i]


@gw.kernel
def backward_kernel(gate_grad, up_grad, out_grad, gate, up):
    for i in gw.grid.range(gate.size):
        x, s = gate.flat[i], sigmoid(gate.flat[i])
        gate_grad.flat[i] = out_grad.flat[i] * up.flat[i] * s * (1 + x * (1 - s))
        up_grad.flat[i] = out_grad.flat[i] * x * s


@custom_op("example::swiglu", forward_kernel[gw.AUTO, 256], backward=backward_kernel[gw.AUTO, 256])
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(gate)  # The kernel fills it.


torch.manual_seed(0)
x = torch.randn(64, 512, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
gate, up = x.chunk(2, dim=1)  # Views, which the kernels read in place.
ours, theirs = swiglu(gate, up), torch.nn.functional.silu(gate) * up

torch.testing.assert_close(ours, theirs)
torch.testing.assert_close(torch.autograd.grad(ours.sum(), x), torch.autograd.grad(theirs.sum(), x))
print(f"SwiGLU and its gradient match PyTorch's on {x.device}")
