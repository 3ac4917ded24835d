// Joins a row's partial results of attention, in order of position. One thread for four columns of a row.
#pragma once

struct MergeArgs {
    DEVICE const Pass* pass;
    DEVICE const float* partials;
    // Null, or those of a second attention, whose keys come after the first's.
    DEVICE const Pass* later_pass;
    DEVICE const float* later_partials;
    // Null, or for each head the score of one more key, whose value is zero.
    DEVICE const float* sinks;
    // With no slices, there is no gate.
    Projection gate;
    Activation out;
    // A head is 2 to the power `head_shift` wide.
    u32 heads, head_shift;
};

#define MERGE_THREADS 128u
// Partials whose loads are in flight together.
#define MERGE_BATCH 10u

INLINE void merge(THREAD Softmax& running, THREAD Quad& sum, Softmax softmax, Quad sums) {
    const Blend blend = join(running, softmax);
    UNROLL for (u32 i = 0; i < 4; i++) sum.v[i] = blend.of(sum.v[i], sums.v[i]);
}

INLINE void merge_row(THREAD Softmax& running, THREAD Quad& sum, ARGUMENT const MergeArgs& args,
                      DEVICE const float* partials, Row row, u32 column) {
    const u32 dim = 1u << args.head_shift, stride = args.heads * (dim + 4), own = column >> args.head_shift;
    DEVICE const float* head = partials + u64(row.first_partial) * stride + own * (dim + 4);
    DEVICE const float* columns = head + (column - own * dim);
    // As in a prompt, where attention has joined the splits.
    if (row.partials == 1) return merge(running, sum, *(DEVICE const Softmax*)(head + dim), load_quad(columns));
    for (u32 first = 0; first < row.partials; first += MERGE_BATCH) {
        // Past the last partial, it is read again and given no weight, so that no branch separates the loads.
        Quad sums[MERGE_BATCH];
        Softmax softmax[MERGE_BATCH];
        UNROLL for (u32 p = 0; p < MERGE_BATCH; p++) {
            const u32 offset = min(first + p, row.partials - 1) * stride;
            sums[p] = load_quad(columns + offset);
            softmax[p] = *(DEVICE const Softmax*)(head + dim + offset);
        }
        UNROLL for (u32 p = 0; p < MERGE_BATCH; p++) {
            if (first + p >= row.partials) softmax[p] = Softmax{NO_SCORE, 0.0f};
            merge(running, sum, softmax[p], sums[p]);
        }
    }
}

KERNEL(merge_attention, MergeArgs, MERGE_THREADS) {
    const u32 column = 4 * (at.part * MERGE_THREADS + at.thread_id);
    if (at.row >= args.pass->rows || column >= args.out.width) return;
    const Row row = rows_of(args.pass)[at.row];
    const Row later_row = rows_of(args.later_pass ? args.later_pass : args.pass)[at.row];
    const float sink = args.sinks ? args.sinks[column >> args.head_shift] : 0.0f;
    await_inputs();

    const Quad gate = read_projection(args.gate, at.row, column);
    Softmax running{NO_SCORE, 0.0f};
    Quad sum = {};
    merge_row(running, sum, args, args.partials, row, column);
    if (args.later_pass) {
        // Attention may have joined these already, so they are joined among themselves first.
        Softmax later{NO_SCORE, 0.0f};
        Quad later_sum = {};
        merge_row(later, later_sum, args, args.later_partials, later_row, column);
        merge(running, sum, later, later_sum);
    }
    if (args.sinks) merge(running, sum, Softmax{sink, 1.0f}, Quad{});
    // Adding zero gives a zero sum one sign, however many empty partials it met.
    UNROLL for (u32 i = 0; i < 4; i++) sum.v[i] = sum.v[i] / running.mass + 0.0f;
    sum = restored(sum, column);
    if (args.gate.slices > 0) {
        UNROLL for (u32 i = 0; i < 4; i++) sum.v[i] *= sigmoid(gate.v[i]);
    }
    *activation_at(args.out, at.row, column) = rounded(sum);
}
