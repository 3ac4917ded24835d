// Attention over bf16 keys and values, which are copied into the two stages by turns.
#pragma once

template <u32 DIM> struct Copying : Tile<DIM> {
    using Tile<DIM>::KEYS, Tile<DIM>::PIECES, Tile<DIM>::THREADS, Tile<DIM>::piece_offset;
    // A thread copies one piece each of several keys.
    static constexpr u32 KEY_STEP = THREADS / PIECES, COPIES = KEYS / KEY_STEP;
    static_assert(KEYS % KEY_STEP == 0, "a tile is copied evenly");

    // Calls `visit(offset in the tile, the key's piece, whether it exists)` for this thread's pieces of a tile.
    template <class Visit> INLINE void each_piece(const Source& source, u32 start, Visit visit) {
        const u32 page = source.page(start), head = source.head, end = source.span.end;
        const u32 first = threadIdx.x / PIECES, piece = threadIdx.x % PIECES;
        State state = source.state;
        state.head_dim = DIM;
        if (start + KEYS <= min(source.span.direct, end)) {
            const u16* keys = key_at(state, page * PAGE_SLOTS + start % PAGE_SLOTS + first, head) + 8 * piece;
            UNROLL for (u32 i = 0; i < COPIES; i++) {
                visit(piece_offset(first + i * KEY_STEP, piece), keys + i * KEY_STEP * DIM, true);
            }
            return;
        }
        u32 addresses[COPIES];
        UNROLL for (u32 i = 0; i < COPIES; i++) addresses[i] = source.address(page, start + first + i * KEY_STEP);
        UNROLL for (u32 i = 0; i < COPIES; i++) {
            const u32 key = first + i * KEY_STEP;
            visit(piece_offset(key, piece), key_at(state, addresses[i], head) + 8 * piece, start + key < end);
        }
    }

    INLINE u32 stage(u32 start) { return start / KEYS % 2 * Tile<DIM>::STAGE_BYTES; }

    INLINE void warm(const Source& source, u32 start) {
        each_piece(source, start, [](u32, const u16* key, bool exists) {
            if (!exists || threadIdx.x % 4 != 0) return;
            warm_line(key);
            if (!KEYS_ARE_VALUES) warm_line(key + PAGE_SLOTS * DIM);
        });
    }

    INLINE void fetch(const Source& source, u32 start) {
        const u32 to = shared_address(source.memory) + stage(start);
        if (start < source.span.end) {
            each_piece(source, start, [=](u32 offset, const u16* key, bool exists) {
                copy_16(to + offset, key, exists);
                if (!KEYS_ARE_VALUES) copy_16(to + Tile<DIM>::BYTES + offset, key + PAGE_SLOTS * DIM, exists);
            });
        }
    }

    INLINE void finish(const Source&) { await_copies(); }
};

ATTEND(32, Copying)
ATTEND(64, Copying)
ATTEND(128, Copying)
ATTEND(256, Copying)
ATTEND(512, Copying)
