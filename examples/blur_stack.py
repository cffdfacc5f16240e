"""Differences of Gaussians by FFT, with the 48 filters shared out among the ranks.

    truelap scale --ranks 1,2 blur_stack.py
    python blur_stack.py

Each rank blurs the image with its share. A difference needs the next rank's first blur, so those
are exchanged. At the end every rank checks its differences against doing all the work alone.
"""

import argparse
import math
import os

import torch
import torch.distributed as dist

import truelap

SIGMAS, TRUNCATE = torch.linspace(1, 30, 48), 5


def filters(sigmas: torch.Tensor, padded: int) -> torch.Tensor:
    """The Gaussians' spectra. Each is centred on the corner, so that it shifts nothing."""
    offsets = torch.fft.fftfreq(padded, 1 / padded, device=sigmas.device)
    lines = torch.exp(-0.5 * (offsets / sigmas[:, None]) ** 2)
    lines *= offsets.abs() <= TRUNCATE * sigmas[:, None]
    lines /= lines.sum(1, keepdim=True)
    return torch.fft.fft(lines).real[:, :, None] * torch.fft.rfft(lines).real[:, None, :]


def blurred(image: torch.Tensor, spectra: torch.Tensor) -> torch.Tensor:
    size, padded = len(image), (spectra.shape[1],) * 2
    spectrum = torch.fft.rfft2(image, padded)
    parts = (
        torch.fft.irfft2(spectrum * some, padded)[:, :size, :size] for some in spectra.split(8)
    )
    return torch.cat(list(parts))


def differences(image: torch.Tensor, spectra: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
    stack = blurred(image, spectra)
    if ranks > 1:
        firsts = [torch.empty_like(image) for _ in range(ranks)]
        dist.all_gather(firsts, stack[0])
        stack = torch.cat([stack, *(first[None] for first in firsts[rank + 1 : rank + 2])])
    return stack.diff(dim=0)


def main(size: int, repeats: int) -> None:
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    image = torch.rand(size, size, generator=torch.Generator().manual_seed(0)).to(device)
    # Room for the widest filter, so that the image does not wrap around.
    padded = 2 ** math.ceil(math.log2(size + TRUNCATE * SIGMAS.max()))
    shares = SIGMAS.to(device).tensor_split(ranks)
    spectra = filters(shares[rank], padded)
    for _ in range(repeats):
        with truelap.lap("blur"):
            own = differences(image, spectra, rank, ranks)

    alone = differences(image, filters(SIGMAS.to(device), padded), 0, 1)
    first = sum(map(len, shares[:rank]))
    torch.testing.assert_close(own, alone[first : first + len(shares[rank])])
    print(f"rank {rank} of {ranks}: its {len(own)} differences match one rank's")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--size", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=20 if torch.cuda.is_available() else 8)
    main(**vars(parser.parse_args()))
