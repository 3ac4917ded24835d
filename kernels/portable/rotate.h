// The signed Walsh-Hadamard transform of each run of a row. One block a run, and one thread for four of its columns.
#pragma once

struct RotateArgs {
    DEVICE const u32* rows;
    Columns from, to;
    DEVICE const float* signs;
    // The threads of a block, a power of two. The inverse applies the signs last.
    u32 threads, inverse;
    float scale;
};

#define ROTATE_THREADS 256u

struct Exchange {
    Quad of[ROTATE_THREADS];
};

INLINE u32 rotated_column(ARGUMENT const RotateArgs& args, Place at) {
    return 4 * (at.part * args.threads + at.thread_id);
}

INLINE Quad rotated_run(ARGUMENT const RotateArgs& args, Place at, LOCAL Exchange& shared) {
    const u32 column = rotated_column(args, at);
    const Quad signs = load_quad(args.signs + column);
    await_inputs();
    Quad x = read_columns(args.from, at.row, column);
    UNROLL for (u32 i = 0; i < 4; i++) x.v[i] *= args.inverse ? 1.0f : signs.v[i];

    x = warp_hadamard(x, at.lane());
    for (u32 mask = LANES; mask < args.threads; mask *= 2) {
        shared.of[at.thread_id] = x;
        block_barrier();
        const Quad other = shared.of[at.thread_id ^ mask];
        block_barrier();
        x = butterfly(x, other, (at.thread_id & mask) != 0);
    }

    UNROLL for (u32 i = 0; i < 4; i++) x.v[i] *= args.inverse ? args.scale * signs.v[i] : args.scale;
    return x;
}

KERNEL_SHARING(rotate_runs, RotateArgs, ROTATE_THREADS, Exchange) {
    if (at.row < *args.rows) write_columns(args.to, at.row, rotated_column(args, at), rotated_run(args, at, shared));
}
