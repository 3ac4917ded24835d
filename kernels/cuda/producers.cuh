// The two warps that fill a matmul's ring. They do no arithmetic.
#pragma once

// Spaces out requests to memory. A zero pace is no limit.
struct Pacer {
    u32 bytes_a_cycle, due;

    METHOD Pacer(Pace pace) : bytes_a_cycle(pace.bytes_a_cycle), due(u32(clock()) - cycles(pace.lead)) {}
    METHOD u32 cycles(u32 bytes) const { return bytes_a_cycle ? bytes / bytes_a_cycle : 0; }
    METHOD bool early() const { return int(u32(clock()) - due) < 0; }
};

INLINE void warm_bytes(const u8* start, u32 bytes) {
    if constexpr (HOPPER) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
}

// Keeps memory busy while the block waits for its inputs, while it finishes its `last` stage, and until the next
// matmul's block has taken its place.
INLINE void fetch_upcoming(const MatmulArgs& args, Pacer pacer, const Ring& last) {
    const Upcoming& next = args.upcoming;
    if (last.lane != 0 || next.pieces == 0) return;
    const u8* piece = next.starts[blockIdx.x % next.runs] + blockIdx.x / next.runs * next.bytes;
    const u32 period = pacer.cycles(next.bytes);
    u32 parted = 0;
    for (u32 left = next.pieces; left > 0; left--, piece += next.stride, pacer.due += period) {
        bool ended;
        while (!(ended = last.has_happened(EMPTIED)) && pacer.early()) __nanosleep(40);
        if (ended && (parted += next.bytes) > args.pace.parting) return;
        warm_bytes(piece, next.bytes);
    }
}

// The same for the next matrix of the experts that were chosen. A few lanes of each block take a part of a piece each.
INLINE void fetch_upcoming(const RoutedArgs& args, Pacer, const Ring& last) {
    constexpr u32 PART_BYTES = 16 << 10, PARTS_A_BLOCK = 6;
    const Upcoming& next = args.upcoming;
    if (last.lane >= PARTS_A_BLOCK || next.pieces == 0) return;
    const u32 index = last.lane * gridDim.x + blockIdx.x, tiles = *args.routing.tile_count;
    // Only other ranks' experts may have been chosen.
    if (tiles == 0) return;
    const u32 piece = index / tiles % next.pieces, offset = index / tiles / next.pieces * PART_BYTES;
    if (offset >= next.bytes) return;
    const u8* own = next.starts[0] + u64(args.routing.tiles[index % tiles].expert) * next.bytes;
    warm_bytes(own + u64(piece) * next.stride + offset, min(PART_BYTES, next.bytes - offset));
}

// A stage holds one chunk: the rows' inputs, then each consumer's tile. No kernel writes weights, so the ring fills
// with them while the inputs are still being computed.
template <class Args> INLINE void feed_weights(const Args& args, Ring ring, u32 tile_rows) {
    const Matrix& matrix = args.matrix;
    Pacer pacer(args.pace);
    const u32 period = pacer.cycles(args.consumers * matrix.tile_bytes);
    Ring last = ring;
    u32 issued = 0;
    for (Rota<Args> rota(args); rota.has_more();) {
        const Stint stint = rota.next(tile_rows);
        const u32 bytes = stint.strips * matrix.tile_bytes;
        ROLLED for (u32 chunk = stint.first; chunk < stint.end; chunk++, issued++, ring.advance()) {
            if (issued < ring.stages) {
                while (pacer.early()) __nanosleep(40);
            } else {
                ring.await_free();
                pacer.due = clock();
            }
            pacer.due += period;
            ring.fill(tile_rows * ROW_BYTES, matrix.tile(chunk, stint.strip), bytes, args.row_tiles == 1);
            last = ring;
        }
    }
    if constexpr (HOPPER) fetch_upcoming(args, pacer, last);
    ring.drain();
}

template <class Args> INLINE void feed_inputs(const Args& args, Ring ring, u32 tile_rows) {
    const u32 capacity = args.input.row_capacity;
    for (Rota<Args> rota(args); rota.has_more();) {
        const Stint stint = rota.next(tile_rows);
        const u8* inputs = (const u8*)args.input.values + (u64(stint.first) * capacity + stint.input_row) * ROW_BYTES;
        u32 chunks = stint.end - stint.first, rows = tile_rows;
        if constexpr (IS_ROUTED<Args>) rows = (stint.end_seat - stint.row + 7) / 8 * 8;
        // Pinned here, so that the arithmetic above is done before the wait.
        asm volatile("" : "+l"(inputs), "+r"(chunks));
        await_inputs();
        ROLLED for (; chunks > 0; chunks--, ring.advance(), inputs += capacity * ROW_BYTES) {
            ring.await_free();
            ring.fill(0, inputs, rows * ROW_BYTES, false);
        }
    }
    ring.drain();
}
