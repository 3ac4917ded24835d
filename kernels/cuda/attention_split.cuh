// The arithmetic of attention within a split: a warp's 16 queries against one tile of keys and values after another.
//
// A head of 512 fits no warp's registers. Two warps then each take half of its dimensions, and add their scores.
#pragma once

// A *stage* of shared memory holds a tile's keys in bf16, then its values. A block has room for two, and after them
// for the scores that halves exchange.
template <u32 DIM> struct Tile {
    static constexpr u32 KEYS = DIM > 256 ? 16 : DIM > 128 ? 32 : 64;
    static constexpr u32 HALVES = DIM > 256 ? 2 : 1, COLUMNS = DIM / HALVES, THREADS = HALVES * WARPGROUP * LANES;
    // A key is this many pieces of 16 bytes. A *panel* is up to 8 of each key's.
    static constexpr u32 PIECES = DIM / 8, PANEL_BYTES = KEYS * 128;
    static constexpr u32 BYTES = KEYS * DIM * 2, STAGE_BYTES = 2 * BYTES;
    static_assert(PAGE_SLOTS % KEYS == 0, "a tile lies in one page");

    // Pieces are swizzled as `wgmma` expects, so that neither a key's eight nor one piece of eight keys share a bank.
    INLINE u32 piece_offset(u32 key, u32 piece) {
        if (PIECES < 8) return (key * PIECES + (piece ^ key / 2 % PIECES)) * 16;
        return piece / 8 * PANEL_BYTES + key * 128 + (piece % 8 ^ key % 8) * 16;
    }

    INLINE u32 half() { return HALVES > 1 ? uniform(threadIdx.x / (WARPGROUP * LANES)) : 0; }
};

// A lane's part of its two queries, as the operands for each 16 dimensions.
template <u32 DIM> struct Queries : Tile<DIM> {
    using Tile<DIM>::COLUMNS;
    uint4 operands[COLUMNS / 16];

    // Four lanes load 32 dimensions, and transpose their pairs.
    METHOD Queries(const u16* const (&own)[2]) {
        const u32 t = threadIdx.x % 4, first = Tile<DIM>::half() * COLUMNS / 8 + t;
        UNROLL for (u32 block = 0; block < COLUMNS / 32; block++) {
            u32 pairs[2][4];
            UNROLL for (u32 r = 0; r < 2; r++) {
                const uint4 loaded = ((const uint4*)own[r])[first + 4 * block];
                u32(&x)[4] = pairs[r];
                x[0] = loaded.x, x[1] = loaded.y, x[2] = loaded.z, x[3] = loaded.w;
                exchange(x[0], x[1], 1), exchange(x[2], x[3], 1), exchange(x[0], x[2], 2), exchange(x[1], x[3], 2);
            }
            operands[2 * block] = {pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1]};
            operands[2 * block + 1] = {pairs[0][2], pairs[1][2], pairs[0][3], pairs[1][3]};
        }
    }

    // From 16 that lie in shared memory as a tile's keys do, at the first panel of this half.
    METHOD explicit Queries(u32 panels) {
        const u32 lane = threadIdx.x % LANES;
        UNROLL for (u32 k = 0; k < COLUMNS / 16; k++) {
            operands[k] = load_pieces(panels + Tile<DIM>::piece_offset(lane % 16, 2 * k + lane / 16));
        }
    }

    INLINE void exchange(u32& early, u32& late, u32 mask) {
        const bool is_late = threadIdx.x & mask;
        const u32 other = shuffle_xor(is_late ? early : late, mask);
        early = is_late ? other : early, late = is_late ? late : other;
    }
};

// `exp(scale · x)` for x up to zero, within 3e-6, in two thirds of the instructions of `exact_exp`. It is
// exactly one at zero, zero below 2⁻¹²⁶, and NaN at NaN.
struct Decay {
    float rate, least;

    METHOD Decay(float scale) : rate(scale * 1.44269504f), least(-127.0f / rate) {}

    METHOD float of(float x) const {
        const float rounder = 12582912.0f + 127.0f;
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(least));
        const float rounded = fma(x, rate, rounder), rest = fma(x, rate, rounder - rounded);
        const float slope = fma(fma(fma(rest, 0.0095828866f, 0.055906511f), rest, 0.24024099f), rest, 0.69312418f);
        return fma(slope, rest, 1.0f) * float_of(bits_of(rounded) << 23);
    }
};

// Of a query's split: whether it has keys that the query may see, and whether it is the span's first or last such.
struct Closing {
    bool is_wanted, is_first, is_last;
};

// A lane has two queries, `r`, and a quarter of the warp's `MIXED` columns of values. Scores are not scaled until the
// split ends.
template <u32 DIM, u32 MIXED = Tile<DIM>::COLUMNS> struct Split : Tile<DIM> {
    using Tile<DIM>::KEYS, Tile<DIM>::COLUMNS, Tile<DIM>::PANEL_BYTES, Tile<DIM>::piece_offset;
    using Scores = float[KEYS / 8][4];
    // With heads of 64, ptxas 12.8 and 13.0 put the weights of `mix` in the registers that hold the queries.
    static constexpr bool BY_WARPGROUP = HOPPER && MIXED >= 128;

    float sums[MIXED / 8][4] = {};
    Softmax softmax[2] = {{NO_SCORE, 0.0f}, {NO_SCORE, 0.0f}};

    INLINE void score(Scores& scores, const Queries<DIM>& queries, u32 keys) {
        if constexpr (BY_WARPGROUP) {
            const u64 first = descriptor(keys, 16, 8 * 128, true);
            pin(scores), open_products();
            UNROLL for (u32 k = 0; k < COLUMNS / 16; k++) {
                wgmma(scores, Groups<KEYS / 8>(), queries.operands[k], first + (k / 4 * PANEL_BYTES + k % 4 * 32) / 16);
            }
            close_products(), await_products<0>(), pin(scores);
        } else {
            const u32 lane = threadIdx.x % LANES;
            UNROLL for (u32 k = 0; k < COLUMNS / 16; k += 2) {
                UNROLL for (u32 n = 0; n < KEYS / 8; n++) {
                    const uint4 key = load_pieces(keys + piece_offset(8 * n + lane % 8, 2 * k + lane / 8));
                    mma(scores[n], queries.operands[k], key.x, key.y);
                    mma(scores[n], queries.operands[k + 1], key.z, key.w);
                }
            }
        }
    }

    METHOD void mix(const uint4 (&weights)[KEYS / 16], u32 values) {
        if constexpr (BY_WARPGROUP) {
            const u64 first = descriptor(values, PANEL_BYTES, 8 * 128, true);
            pin(sums), open_products();
            UNROLL for (u32 k = 0; k < KEYS / 16; k++) {
                UNROLL for (u32 n = 0; n < MIXED / 8; n += 16) {
                    wgmma<true>(sums + n, Groups<16>(), weights[k], first + (n / 8 * PANEL_BYTES + k * 2048) / 16);
                }
            }
            close_products(), await_products<0>(), pin(sums);
        } else {
            const u32 lane = threadIdx.x % LANES;
            UNROLL for (u32 k = 0; k < KEYS / 16; k++) {
                UNROLL for (u32 n = 0; n < MIXED / 8; n += 2) {
                    const uint4 value = load_pieces<true>(values + piece_offset(16 * k + lane % 16, n + lane / 16));
                    mma(sums[n], weights[k], value.x, value.y);
                    mma(sums[n + 1], weights[k], value.z, value.w);
                }
            }
        }
    }

    // Both halves get the same bits.
    INLINE void add_halves(Scores& scores, Quad* room) {
        constexpr u32 THREADS = Tile<DIM>::THREADS;
        UNROLL for (u32 n = 0; n < KEYS / 8; n++) {
            room[n * THREADS + threadIdx.x] = {{scores[n][0], scores[n][1], scores[n][2], scores[n][3]}};
        }
        __syncthreads();
        UNROLL for (u32 n = 0; n < KEYS / 8; n++) {
            const Quad other = room[n * THREADS + (threadIdx.x ^ THREADS / 2)];
            UNROLL for (u32 i = 0; i < 4; i++) scores[n][i] += other.v[i];
        }
    }

    INLINE void hide_unseen(Scores& scores, const Sight (&sights)[2], u32 start) {
        const bool sees_all = max(sights[0].first, sights[1].first) <= start &&
                              min(sights[0].end, sights[1].end) >= start + KEYS;
        if (__all_sync(~0u, sees_all)) return;
        UNROLL for (u32 i = 0; i < KEYS / 2; i++) {
            const Sight sight = sights[i % 4 / 2];
            const u32 position = start + threadIdx.x % 4 * 2 + i / 4 * 8 + i % 2;
            if (position < sight.first || position >= sight.end) scores[i / 4][i % 4] = -INFINITE;
        }
    }

    // The tile starts at position `start`, and lies `stage` bytes into the block's memory.
    METHOD void take_tile(u8* memory, u32 stage, const Queries<DIM>& queries, const Sight (&sights)[2], u32 start,
                          float scale) {
        const u32 keys = shared_address(memory) + stage + Tile<DIM>::half() * COLUMNS / 64 * PANEL_BYTES;
        Scores scores = {};
        score(scores, queries, keys);
        if constexpr (Tile<DIM>::HALVES > 1) add_halves(scores, (Quad*)(memory + 2 * Tile<DIM>::STAGE_BYTES));
        hide_unseen(scores, sights, start);
        take_scores(scores, keys + (KEYS_ARE_VALUES ? 0 : Tile<DIM>::BYTES), scale);
    }

    METHOD void take_scores(const Scores& scores, u32 values, float scale) {
        const Decay decay(scale);
        u32 pairs[KEYS / 8][2];
        float shrinks[2];
        UNROLL for (u32 r = 0; r < 2; r++) {
            float largest = softmax[r].largest;
            UNROLL for (u32 i = 0; i < KEYS / 4; i++) largest = max(largest, scores[i / 2][2 * r + i % 2]);
            largest = max(largest, shuffle_xor(largest, 1));
            largest = max(largest, shuffle_xor(largest, 2));
            shrinks[r] = decay.of(softmax[r].largest - largest);
            float mass = softmax[r].mass * shrinks[r];
            UNROLL for (u32 n = 0; n < KEYS / 8; n++) {
                const float first = decay.of(scores[n][2 * r] - largest);
                const float second = decay.of(scores[n][2 * r + 1] - largest);
                mass += first + second;
                pairs[n][r] = bf16_pair(first, second);
            }
            softmax[r] = {largest, mass};
        }
        if (__any_sync(~0u, shrinks[0] != 1.0f || shrinks[1] != 1.0f)) {
            UNROLL for (u32 i = 0; i < MIXED / 2; i++) sums[i / 4][i % 4] *= shrinks[i % 4 / 2];
        }

        uint4 weights[KEYS / 16];
        UNROLL for (u32 k = 0; k < KEYS / 16; k++) {
            weights[k] = {pairs[2 * k][0], pairs[2 * k][1], pairs[2 * k + 1][0], pairs[2 * k + 1][1]};
        }
        mix(weights, values);
    }

    // Of a query, over the whole split.
    METHOD Softmax total(u32 r, float scale) const {
        Softmax own{softmax[r].largest * scale, softmax[r].mass};
        own.mass += shuffle_xor(own.mass, 1);
        own.mass += shuffle_xor(own.mass, 2);
        return own;
    }

    // Joins the split to a query's partial, where the same lanes left the span's earlier splits, and starts anew. Until
    // the last, a lane keeps its columns in fours, and each half keeps its own softmax.
    METHOD void close(u32 r, float* partial, float scale, Closing closing) {
        const u32 t = threadIdx.x % 4, half = Tile<DIM>::half();
        Softmax own = total(r, scale);
        Softmax* stored = (Softmax*)(partial + DIM) + half;
        Quad* fours = (Quad*)(partial + half * COLUMNS) + t;
        if (closing.is_wanted && !closing.is_first) {
            Softmax running = *stored;
            const Blend blend = join(running, own);
            own = running;
            UNROLL for (u32 n = 0; n < COLUMNS / 8; n += 2) {
                const Quad before = fours[2 * n];
                UNROLL for (u32 i = 0; i < 4; i++) {
                    float& sum = sums[n + i / 2][2 * r + i % 2];
                    sum = blend.of(before.v[i], sum);
                }
            }
        }
        __syncwarp();
        if (closing.is_wanted && closing.is_last) {
            float2* pairs = (float2*)(partial + half * COLUMNS) + t;
            UNROLL for (u32 n = 0; n < COLUMNS / 8; n++) pairs[4 * n] = {sums[n][2 * r], sums[n][2 * r + 1]};
        } else if (closing.is_wanted) {
            UNROLL for (u32 n = 0; n < COLUMNS / 8; n += 2) {
                fours[2 * n] = {{sums[n][2 * r], sums[n][2 * r + 1], sums[n + 1][2 * r], sums[n + 1][2 * r + 1]}};
            }
        }
        if (closing.is_wanted && t == 0) *stored = own;
        softmax[r] = {NO_SCORE, 0.0f};
        UNROLL for (u32 n = 0; n < COLUMNS / 8; n++) sums[n][2 * r] = sums[n][2 * r + 1] = 0.0f;
    }
};
