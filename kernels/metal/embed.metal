// The embedding lookup for one weight format, named by the macro FORMAT.

struct EmbedArgs {
    DEVICE const Pass* pass;
    Matrix table;
    DEVICE float* stream;
    u32 width;
};

// One block for a chunk of a token's row, and a thread for each step of each run. It unpacks as the matmul does, so a
// tied head needs no second copy.
KERNEL(embed, EmbedArgs, 4 * STEPS) {
    const u32 quarter = at.thread_id / STEPS, step = at.thread_id % STEPS;
    const u32 column = at.part * CHUNK + 2 * STEPS * quarter + step;
    if (at.row >= args.pass->rows || column >= args.width) return;
    const u32 token = rows_of(args.pass)[at.row].token;
    FORMAT tile;
    tile.open(args.table, token / STRIP, at.part, LaneSpot{token % STRIP / 4, quarter});
    const Operands weights = tile.unpack(step);
    DEVICE float* out = args.stream + u64(at.row) * args.width + column;
    float factor = 1.0f;
    if (FORMAT::has_factors()) factor = factors_at(args.table, token / STRIP, token % STRIP / 4).v[token % 4];
    out[0] = weights.first.v[token % 4] * factor;
    out[STEPS] = weights.second.v[token % 4] * factor;
}
