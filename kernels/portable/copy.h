// Plain copies: of the rows that want an output into the head's buffers, and of an expert's weights into its slot.
#pragma once

struct GatherStreamArgs {
    DEVICE const Pass* pass;
    DEVICE const float* from;
    DEVICE float* to;
    u32 width;
};

struct GatherActivationArgs {
    DEVICE const Pass* pass;
    Activation from, to;
};

#define GATHER_THREADS 256u

INLINE u32 requesting_row(DEVICE const Pass* pass, u32 output) {
    return section<Request>(pass, pass->requests_at)[output].row;
}

KERNEL(gather_stream, GatherStreamArgs, GATHER_THREADS) {
    const u32 column = 4 * (at.part * GATHER_THREADS + at.thread_id);
    if (at.row >= args.pass->outputs || column >= args.width) return;
    const u64 source = requesting_row(args.pass, at.row);
    await_inputs();
    *(DEVICE Quad*)(args.to + u64(at.row) * args.width + column) = load_quad(args.from + source * args.width + column);
}

KERNEL(gather_activation, GatherActivationArgs, GATHER_THREADS) {
    const u32 column = 4 * (at.part * GATHER_THREADS + at.thread_id);
    if (at.row >= args.pass->outputs || column >= args.to.width) return;
    const u32 source = requesting_row(args.pass, at.row);
    await_inputs();
    *activation_at(args.to, at.row, column) = *activation_at(args.from, source, column);
}

// Runs that lie one after another go `stride` apart. Both count quads.
struct ScatterArgs {
    DEVICE const Quad* from;
    DEVICE Quad* to;
    u32 run, stride;
};

KERNEL(scatter_runs, ScatterArgs, GATHER_THREADS) {
    const u32 index = at.part * GATHER_THREADS + at.thread_id;
    if (index >= args.run) return;
    await_inputs();
    args.to[u64(at.row) * args.stride + index] = args.from[u64(at.row) * args.run + index];
}
