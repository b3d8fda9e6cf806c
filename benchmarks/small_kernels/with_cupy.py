import cupy
import numpy as np

from . import THREADS

BODIES = {
    "copy": "if (i < n) out[i] = x[i];",
    "saxpy": "if (i < n) out[i] += 2.5f * x[i];",
    "stencil": """
        int row = blockIdx.y * blockDim.y + threadIdx.y, at = row * width + i;
        if (0 < row && row < n - 1 && 0 < i && i < width - 1)
            out[at] = 0.2f * (x[at] + x[at - width] + x[at + width] + x[at - 1] + x[at + 1]);""",
    "leaky_relu": "if (i < n) out[i] = x[i] > 0 ? x[i] : 0.01f * x[i];",
    "row_sums": """
        if (i < n) {
            float total = 0;
            for (int col = 0; col < width; col++) total += x[i * width + col];
            out[i * width] = total;
        }""",
    "sigmoid": "if (i < n) out[i] = 1 / (1 + expf(-x[i]));",
    "reverse": "if (i < n) out[i] = x[n - 1 - i];",
    "series": """
        if (i < n) {
            float total = 0;
            for (int k = 0; k < n / 256; k++) total += expf(-k * x[i] * x[i]) / sqrtf(k + 1);
            out[i] = total;
        }""",
}


def prepare(name, x):
    source, out = cupy.asarray(x), cupy.asarray(np.ones_like(x))
    grid, block = ((4, 4), (16, 16)) if name == "stencil" else ((-(-len(x) // THREADS),), (THREADS,))
    text = f"""extern "C" __global__ void {name}(const float* x, float* out, int n, int width) {{
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        {BODIES[name]}
    }}"""
    cupy.cuda.Device().synchronize()

    def run():
        cupy.RawKernel(text, name)(grid, block, (source, out, np.int32(len(x)), np.int32(x.shape[-1])))
        cupy.cuda.Device().synchronize()

    return run, out.get
