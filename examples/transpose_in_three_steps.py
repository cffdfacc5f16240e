"""Take a slow transpose to the GPU's memory bandwidth, in three steps that the report leads to.

It needs CuPy and an NVIDIA GPU. The second and third limits show only in hardware counters.
"""

import sys

import truelap

SIDE, TILE = 8192, 32
SOURCE = """
#define KERNEL(name) extern "C" __global__ void name(const float *in, float *out, int side)

// A thread for each row makes only 32 blocks. Expect "too few blocks".
KERNEL(by_rows) {
    int y = blockIdx.x * blockDim.x + threadIdx.x;
    for (int x = 0; x < side; x++) out[x * side + y] = in[y * side + x];
}

// Step 1: a thread for each value. Neighbours write a row apart. Expect "uncoalesced access".
KERNEL(by_values) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y;
    out[x * side + y] = in[y * side + x];
}

template <int WIDTH> __device__ void through_a_tile(const float *in, float *out, int side) {
    __shared__ float tile[32][WIDTH];
    int x = 32 * blockIdx.x, y = 32 * blockIdx.y, lane = threadIdx.x;
    for (int row = 0; row < 32; row += 8)
        tile[row + threadIdx.y][lane] = in[(y + row + threadIdx.y) * side + x + lane];
    __syncthreads();
    for (int row = 0; row < 32; row += 8)
        out[(x + row + threadIdx.y) * side + y + lane] = tile[lane][row + threadIdx.y];
}

// Step 2: go through shared memory. A tile's column is all in one bank. Expect "bank conflicts".
KERNEL(by_tiles) { through_a_tile<32>(in, out, side); }

// Step 3: pad the tile's rows. Expect "DRAM bandwidth".
KERNEL(by_padded_tiles) { through_a_tile<33>(in, out, side); }
"""
LAUNCHES = {  # the grid and the block
    "by_rows": ((SIDE // 256,), (256,)),
    "by_values": ((SIDE // 256, SIDE), (256,)),
    "by_tiles": ((SIDE // TILE, SIDE // TILE), (TILE, 8)),
    "by_padded_tiles": ((SIDE // TILE, SIDE // TILE), (TILE, 8)),
}


def timings():
    import cupy

    module, matrix = cupy.RawModule(code=SOURCE), cupy.random.rand(SIDE, SIDE, dtype="f4")
    for name, (grid, block) in LAUNCHES.items():
        kernel, result = module.get_function(name), cupy.zeros_like(matrix)
        launch = grid, block, (matrix, result, cupy.int32(SIDE))
        timing = truelap.bench(kernel, *launch, name=name, explain=True, nbytes=2 * matrix.nbytes)
        assert cupy.array_equal(result, matrix.T)
        yield timing


if __name__ == "__main__":
    try:
        for each in timings():
            print(each, end="\n\n")
    except ModuleNotFoundError as error:
        sys.exit(f"This example needs CuPy and an NVIDIA GPU ({error}).")
