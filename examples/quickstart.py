"""Draws the Mandelbrot set on the best device here, checks it against NumPy, and times both."""

import math
import struct
import time
import zlib
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.text import Text

import gridwork as gw

WIDTH, HEIGHT, STEPS = 1200, 800, 300
ESCAPED = 256.0  # Of |z| squared. Any bound above 4 is right; a large one gives smoother colours.


@gw.kernel
def mandelbrot(image, xs, ys):
    """One thread a pixel: how long z takes to escape, or 0 if it stays."""
    row, col = gw.global_idx.y, gw.global_idx.x
    if row >= len(ys) or col >= len(xs):
        return
    z, c = 0j, complex(xs[col], ys[row])
    for step in range(STEPS):
        z = z * z + c
        size = z.real**2 + z.imag**2
        if size > ESCAPED:
            image[row, col] = step + 4 - math.log2(math.log2(size))
            return
    image[row, col] = 0


def mandelbrot_in_numpy(xs, ys):
    """The same, working only on the points that have not yet escaped."""
    c = (xs + 1j * ys[:, None]).ravel()
    image, z, pixels = np.zeros(c.size, np.float32), np.zeros_like(c), np.arange(c.size)
    for step in range(STEPS):
        z = z * z + c
        size = z.real**2 + z.imag**2
        out = size > ESCAPED
        image[pixels[out]] = step + 4 - np.log2(np.log2(size[out]))
        z, c, pixels = z[~out], c[~out], pixels[~out]
    return image.reshape(len(ys), len(xs))


def main():
    ctx = gw.DeviceContext()  # A GPU if there is one, else every core of the CPU.
    real = np.float64 if "f64" in ctx.device.features else np.float32  # Apple's GPUs only emulate f64.
    xs, ys = np.linspace(-2.5, 1.1, WIDTH, dtype=real), np.linspace(1.2, -1.2, HEIGHT, dtype=real)
    arguments = ctx.empty((HEIGHT, WIDTH), gw.f32), ctx.tensor(xs), ctx.tensor(ys)
    grid, block = (gw.ceildiv(WIDTH, 8), gw.ceildiv(HEIGHT, 16)), (8, 16)

    mandelbrot[grid, block](*arguments)  # The first launch compiles.
    start = ctx.record()
    mandelbrot[grid, block](*arguments)
    kernel_ms = start.elapsed_ms(ctx.record())
    image = arguments[0].numpy()

    began = time.perf_counter()
    expected = mandelbrot_in_numpy(xs, ys)
    numpy_ms = 1000 * (time.perf_counter() - began)

    # The set's edge is chaotic, so there one fused multiply-add can change a pixel.
    agreement = np.isclose(image, expected, rtol=1e-3).mean()
    if agreement < (0.999 if real is np.float64 else 0.99):
        raise SystemExit(f"Only {agreement:.3%} of the pixels agree with NumPy's.")

    colours = colour(image)
    write_png(Path("mandelbrot.png"), colours)
    show(colours)
    print(f"{WIDTH} x {HEIGHT} pixels, saved as mandelbrot.png; {agreement:.3%} agree with NumPy's")
    print(f"NumPy    {numpy_ms:9.2f} ms")
    print(f"gridwork {kernel_ms:9.2f} ms on {ctx.device.id} ({ctx.device.name}), {numpy_ms / kernel_ms:,.0f}x as fast")


def colour(image):
    stops = [0, 0.5, 6, 12, 22, 45, 100, STEPS]
    palette = [(0, 0, 0), (6, 8, 40), (14, 30, 110), (40, 130, 210), (235, 250, 250), (255, 175, 20), (190, 50, 20)]
    channels = zip(*palette, (60, 0, 40), strict=True)
    return np.stack([np.interp(image, stops, channel) for channel in channels], axis=-1).astype(np.uint8)


def write_png(path, colours):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", WIDTH, HEIGHT, 8, 2, 0, 0, 0)  # 8 bits each of red, green and blue.
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in colours))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def show(colours):
    """Each character is two pixels, one above the other; or a shade, where there is no colour."""
    console = Console()
    side = gw.ceildiv(WIDTH, min(console.width, 100))
    rows, cols = HEIGHT // (2 * side), WIDTH // side
    small = colours[: 2 * rows * side, : cols * side].reshape(rows, 2, side, cols, side, 3).mean(axis=(2, 4))
    has_colour = console.color_system and not console.no_color and console.encoding.startswith("utf")
    for upper, lower in small.astype(int).tolist():
        line = Text()
        for top, bottom in zip(upper, lower, strict=True):
            if has_colour:
                line.append("▀", "rgb({},{},{}) on rgb({},{},{})".format(*top, *bottom))
            else:
                line.append(" .:-=+*#%@"[min(math.ceil(sum(top + bottom) / 130), 9)])
        console.print(line)


if __name__ == "__main__":
    main()
