// Attention to latents of 512 in a narrow pass, whose few spans would leave most of a card idle. It gives the bits of
// attention.cuh, sooner.
//
// A block takes only 16 of a span's queries, and 128 keys in a *round*. Its warps score the round's tiles abreast, each
// one half of two tiles. Then each takes all the tiles in order, for an eighth of the columns.
#pragma once

// The spans of a window and those of its pools share a launch.
struct AbreastArgs {
    AttendArgs sources[2];
    u32 count;
};

struct Abreast : Tile<512> {
    static constexpr u32 DIM = 512, WARPS = THREADS / LANES, MIXED = DIM / WARPS;
    static constexpr u32 TILES = 8, ROUND = TILES * KEYS, OWN_TILES = TILES / WARPGROUP;
    static_assert(OWN_TILES * KEYS == LANES && PIECES == HALVES * LANES, "a lane finds one key, and copies one piece");
    using Part = Split<DIM, MIXED>;

    struct Room {
        u8 tiles[TILES][BYTES], queries[BYTES];
        Quad scores[TILES][HALVES][KEYS / 8][LANES];
    };

    // The splits that have ended.
    struct Joined {
        float sums[MIXED / 8][4] = {};
        Softmax softmax[2] = {{NO_SCORE, 0.0f}, {NO_SCORE, 0.0f}};

        METHOD void add(const Part& split, float scale) {
            UNROLL for (u32 r = 0; r < 2; r++) {
                const Blend blend = join(softmax[r], split.total(r, scale));
                UNROLL for (u32 i = 0; i < MIXED / 4; i++) {
                    float& sum = sums[i / 2][2 * r + i % 2];
                    sum = blend.of(sum, split.sums[i / 2][2 * r + i % 2]);
                }
            }
        }

        METHOD void store(u32 r, float* partial) const {
            float2* pairs = (float2*)(partial + warp() * MIXED) + lane() % 4;
            UNROLL for (u32 n = 0; n < MIXED / 8; n++) pairs[4 * n] = {sums[n][2 * r], sums[n][2 * r + 1]};
            if (warp() == 0 && lane() % 4 == 0) *(Softmax*)(partial + DIM) = softmax[r];
        }
    };

    INLINE u32 lane() { return threadIdx.x % LANES; }
    INLINE u32 warp() { return threadIdx.x / LANES; }
    INLINE u32 own_tile() { return warp() % WARPGROUP * OWN_TILES; }

    INLINE void fetch_queries(const AttendArgs& args, const Span& span, u32 first, Room& room) {
        UNROLL for (u32 i = 0; i < WARP_QUERIES * PIECES / THREADS; i++) {
            const u32 query = (i * THREADS + threadIdx.x) / PIECES, piece = threadIdx.x % PIECES;
            const u16* from = args.query + u64(span.first_query + min(first + query, span.queries - 1)) * DIM;
            copy_16(shared_address(room.queries) + piece_offset(query, piece), from + 8 * piece);
        }
    }

    // A warp copies the keys that it scores.
    INLINE void fetch(const Source& source, Room& room, u32 start, u32 end) {
        const u32 first = start + own_tile() * KEYS;
        if (first >= end) return;
        const u32 position = min(first + lane(), end - 1), found = source.address(source.page(position), position);
        const u32 to = shared_address(room.tiles[own_tile()]), piece = half() * LANES + lane();
        UNROLL for (u32 key = 0; key < LANES; key++) {
            const u16* from = key_at(source.state, __shfl_sync(~0u, found, key), 0) + 8 * piece;
            copy_16(to + key / KEYS * BYTES + piece_offset(key % KEYS, piece), from, first + key < end);
        }
    }

    INLINE void score(Room& room) {
        const u32 own = half(), keys = shared_address(room.tiles[own_tile()]) + own * BYTES / HALVES;
        const Queries<DIM> queries(shared_address(room.queries) + own * BYTES / HALVES);
        Part::Scores scores[OWN_TILES] = {};
        UNROLL for (u32 tile = 0; tile < OWN_TILES; tile++) Part::score(scores[tile], queries, keys + tile * BYTES);
        UNROLL for (u32 i = 0; i < OWN_TILES * KEYS / 8; i++) {
            const float(&x)[4] = scores[i / (KEYS / 8)][i % (KEYS / 8)];
            room.scores[own_tile() + i / (KEYS / 8)][own][i % (KEYS / 8)][lane()] = {{x[0], x[1], x[2], x[3]}};
        }
    }

    INLINE void add_halves(Part::Scores& scores, const Room& room, u32 tile) {
        UNROLL for (u32 n = 0; n < KEYS / 8; n++) {
            const Quad early = room.scores[tile][0][n][lane()], late = room.scores[tile][1][n][lane()];
            UNROLL for (u32 i = 0; i < 4; i++) scores[n][i] = early.v[i] + late.v[i];
        }
    }

    // A span's queries from `first` on.
    INLINE void attend_queries(const AttendArgs& args, const Span& span, u32 first, Room& room) {
        float* partials[2];
        Sight sights[2];
        UNROLL for (u32 r = 0; r < 2; r++) {
            const Query query(args, span, 0, first, r);
            const u64 partial = (query.row.first_partial + span.partial) * args.group + query.head;
            const bool is_wanted = query.is_real && span.start < query.row.horizon;
            partials[r] = is_wanted ? args.partials + partial * (DIM + 4) : nullptr;
            sights[r] = sight_of(args, query.row);
            sights[r].end = min(sights[r].end, query.row.horizon);
        }
        const Source source{args.state, section<u32>(args.pass, args.pass->tables_at), span, 0, nullptr};
        await_inputs();

        fetch_queries(args, span, first, room);
        Part split;
        Joined joined;
        ROLLED for (u32 start = span.start, end; start < span.end; start = end) {
            // A split is whole rounds.
            end = min(span.end, (start | (ROUND - 1)) + 1);
            fetch(source, room, start, end);
            await_copies();
            __syncthreads();
            if (start + own_tile() * KEYS < end) score(room);
            __syncthreads();
            ROLLED for (u32 tile = 0; start + tile * KEYS < end; tile++) {
                Part::Scores scores;
                add_halves(scores, room, tile);
                Part::hide_unseen(scores, sights, start + tile * KEYS);
                split.take_scores(scores, shared_address(room.tiles[tile]) + warp() * PANEL_BYTES, args.scale);
            }
            __syncthreads();
            if (end == min(span.end, split_end(args, start))) joined.add(split, args.scale), split = Part();
        }
        UNROLL for (u32 r = 0; r < 2; r++) {
            if (partials[r]) joined.store(r, partials[r]);
        }
    }

    INLINE void attend(const AbreastArgs& args) {
        extern __shared__ __align__(1024) u8 memory[];
        start_next_kernel();
        const u32 earlier = args.sources[0].pass->spans, later = args.count > 1 ? args.sources[1].pass->spans : 0;
        ROLLED for (u32 task = blockIdx.x; task < (earlier + later) * WARPGROUP; task += gridDim.x) {
            const u32 index = task / WARPGROUP, first = task % WARPGROUP * WARP_QUERIES, is_later = index >= earlier;
            const AttendArgs& source = args.sources[is_later];
            const Span span = section<Span>(source.pass, source.pass->spans_at)[index - is_later * earlier];
            if (first < span.queries) attend_queries(source, span, first, *(Room*)memory);
        }
        // Every row's list may be empty.
        if (blockIdx.x == 0) await_inputs();
    }
};

ENTRY(attend_abreast, AbreastArgs, Abreast::THREADS) { Abreast::attend(args); }
