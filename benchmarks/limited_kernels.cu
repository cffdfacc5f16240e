// Each kernel has one planted limit. All take a source, a target and a count.
#define KERNEL(name, T) extern "C" __global__ void name(const T *source, T *target, int count)
#define PLACE (blockIdx.x * blockDim.x + threadIdx.x)

template <typename T, typename Factor>
__device__ T four_chains(int rounds, Factor factor) {
    T a = threadIdx.x, b = 1, c = 2, d = 3;
    for (int round = 0; round < rounds; round++) {
        a = a * factor + factor;
        b = b * factor + factor;
        c = c * factor + factor;
        d = d * factor + factor;
    }
    return a + b + c + d;
}

KERNEL(singles, float) { target[PLACE] = four_chains<float>(count, 0.999f); }
KERNEL(doubles, double) { target[PLACE] = four_chains<double>(count, 0.999); }
KERNEL(literals, float) { target[PLACE] = four_chains<float>(count, 0.999); }
KERNEL(one_lane, float) { target[PLACE] = threadIdx.x % 32 ? 0 : four_chains<float>(count, 0.999f); }
KERNEL(one_block, float) { target[PLACE] = four_chains<float>(blockIdx.x ? 10 : count, 0.999f); }
KERNEL(copy, float4) { target[PLACE] = source[PLACE]; }
KERNEL(scattered, float) { target[PLACE] = source[33ll * PLACE % count]; }
KERNEL(one_address, float) { atomicAdd(target, source[PLACE]); }

KERNEL(reread, float4) {
    unsigned all = gridDim.x * blockDim.x;
    float sum = 0;
    for (int round = 0; round < count; round++) {
        float4 read = __ldcg(source + (PLACE + 8192 * round) % all);  // past L1
        sum += read.x + read.y + read.z + read.w;
    }
    if (sum < 0) target->x = sum;  // never, but the compiler cannot know
}

KERNEL(tally, float) {
    float counts[256] = {};
    unsigned slot = PLACE;
    for (int round = 0; round < count; round++) {
        slot = 1664525 * slot + 1013904223;
        counts[slot >> 24] += source[round];
    }
    target[PLACE] = counts[threadIdx.x];
}

KERNEL(one_bank, float) {
    __shared__ volatile float rows[256][32];
    for (int row = threadIdx.x / 32; row < 256; row += 8) rows[row][threadIdx.x % 32] = row;
    __syncthreads();
    float sum = 0;
    for (int round = 0; round < count; round++) sum += rows[threadIdx.x][round % 32];
    target[PLACE] = sum;
}
