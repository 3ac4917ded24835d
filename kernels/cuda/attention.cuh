// Paged attention on tensor cores, as partial results that portable/merge.h joins. portable/spans.h gives the order of
// its sums. A block takes one key head of a span of up to 64 queries.
//
// A head of 512 fits no warp's registers. Its queries are read again for each tile, through the L1 cache, and two warps
// each score them and mix half of the columns. A span then has up to 32.
#pragma once

constexpr u32 THREADS = 128;

// A *stage* of shared memory holds a tile's keys in bf16, then its values. A block has room for two.
template <u32 DIM> struct Tile {
    static constexpr u32 KEYS = DIM > 256 ? 16 : DIM > 128 ? 32 : 64;
    // A key is this many pieces of 16 bytes.
    static constexpr u32 PIECES = DIM / 8;
    static constexpr u32 BYTES = KEYS * DIM * 2, STAGE_BYTES = 2 * BYTES;
    static_assert(PAGE_SLOTS % KEYS == 0, "a tile lies in one page");

    // Pieces are swizzled, so that neither two neighbouring keys nor one piece of eight keys share a bank.
    INLINE u32 piece_offset(u32 key, u32 piece) {
        return (key * PIECES + (piece ^ (key % 2 * 4 + key / 2 % 4) % PIECES)) * 16;
    }
};

// One key head of one span, on its way to shared memory.
struct Source {
    const State& state;
    const u32* tables;
    const Span& span;
    u32 head;
    u8* memory;

    METHOD u32 page(u32 position) const { return tables[span.pages + position / PAGE_SLOTS]; }

    // The slot of a position, which is in `page` unless it is on the detour.
    METHOD u32 address(u32 page, u32 position) const {
        u32 address = page * PAGE_SLOTS + position % PAGE_SLOTS;
        if (position >= span.direct && position < span.end) address = tables[span.detour + position - span.direct];
        return address;
    }
};

// A `Feed` takes a source and the start of a tile. `warm` brings the tile to the L2 cache, and `fetch` starts this
// thread's copies of it. `advance` finishes this thread's part of the tile's `stage`, and fetches the next tile.
template <u32 DIM, class Feed> struct Attention : Tile<DIM> {
    using Tile<DIM>::KEYS, Tile<DIM>::piece_offset;
    static constexpr u32 HALVES = DIM > 256 ? 2 : 1, COLUMNS = DIM / HALVES;

    // Which 16 queries of the span this warp has, and the first of its columns.
    INLINE u32 team() { return threadIdx.x / LANES / HALVES; }
    INLINE u32 first_column() { return threadIdx.x / LANES % HALVES * COLUMNS; }

    // A lane's pieces of its two queries, one in each block of 32 dimensions.
    struct Queries {
        const uint4* pieces[2];
        uint4 held[2][HALVES > 1 ? 1 : DIM / 32];

        METHOD void load(u32 r, const u16* query) {
            pieces[r] = (const uint4*)query + threadIdx.x % 4;
            if constexpr (HALVES == 1) {
                UNROLL for (u32 block = 0; block < DIM / 32; block++) held[r][block] = pieces[r][4 * block];
            }
        }

        METHOD uint4 at(u32 r, u32 block) const {
            if constexpr (HALVES == 1) return held[r][block];
            else return pieces[r][4 * block];
        }
    };

    // One warp's 16 queries within one split. A lane has two of them, `r`, and a quarter of their columns.
    struct Split {
        float sums[COLUMNS / 8][4] = {};
        Softmax softmax[2] = {{NO_SCORE, 0.0f}, {NO_SCORE, 0.0f}};

        // `seen[r]` is how many of the tile's keys a query sees; it may be negative or past the tile. A warp with
        // `few` queries has no second ones. If any is `narrowed`, `sight(r)` is the part of those keys that it keeps.
        // Heads over 128 have no register to spare for that. The host gives them no block, and they take a `window`.
        template <class Kept>
        METHOD void take_tile(const u8* stage, const Queries& queries, const int (&seen)[2], bool few, float scale,
                              u32 window, bool narrowed, Kept sight) {
            const u32 lane = threadIdx.x % LANES, g = lane / 4, t = lane % 4;
            float scores[KEYS / 8][4] = {};
            constexpr u32 TOGETHER = HALVES > 1 ? 4 : DIM / 32;
            _Pragma("unroll TOGETHER") for (u32 block = 0; block < DIM / 32; block++) {
                const uint4 upper = queries.at(0, block), lower = queries.at(1, block);
                UNROLL for (u32 n = 0; n < KEYS / 8; n++) {
                    const uint4 key = *(const uint4*)(stage + 8 * n * DIM * 2 + piece_offset(g, 4 * block + t));
                    mma(scores[n], upper.x, lower.x, upper.y, lower.y, key.x, key.y);
                    mma(scores[n], upper.z, lower.z, upper.w, lower.w, key.z, key.w);
                }
            }

            if (narrowed) {
                UNROLL for (u32 r = 0; r < 2; r++) {
                    const int2 kept = sight(r);
                    UNROLL for (u32 i = 0; i < KEYS / 4; i++) {
                        const int key = i / 2 * 8 + i % 2 + 2 * t;
                        if (key < kept.x || key >= kept.y) scores[i / 2][2 * r + i % 2] = -INFINITE;
                    }
                }
            }

            u32 masses[KEYS / 8][2] = {};
            UNROLL for (u32 r = 0; r < 2; r++) {
                if (r == 1 && few) break;
                float largest = softmax[r].largest;
                UNROLL for (u32 i = 0; i < KEYS / 4; i++) {
                    float& score = scores[i / 2][2 * r + i % 2];
                    const int behind = seen[r] - int(2 * t) - int(i / 2 * 8 + i % 2) - 1;
                    score = (DIM > 128 ? u32(behind) < window : behind >= 0) ? score * scale : -INFINITE;
                    largest = max(largest, score);
                }
                largest = max(largest, shuffle_xor(largest, 1));
                largest = max(largest, shuffle_xor(largest, 2));
                const float shrink = exact_exp(softmax[r].largest - largest);
                float mass = softmax[r].mass * shrink;
                UNROLL for (u32 n = 0; n < KEYS / 8; n++) {
                    const float first = exact_exp(scores[n][2 * r] - largest);
                    const float second = exact_exp(scores[n][2 * r + 1] - largest);
                    mass += first + second;
                    masses[n][r] = bf16_pair(first, second);
                }
                softmax[r] = {largest, mass};
                UNROLL for (u32 n = 0; n < COLUMNS / 8; n++) sums[n][2 * r] *= shrink, sums[n][2 * r + 1] *= shrink;
            }

            const u32 values = shared_address(stage) + (KEYS_ARE_VALUES ? 0 : Tile<DIM>::BYTES) + 2 * first_column();
            UNROLL for (u32 k = 0; k < KEYS / 16; k++) {
                const u32 *early = masses[2 * k], *late = masses[2 * k + 1];
                UNROLL for (u32 n = 0; n < COLUMNS / 8; n += 2) {
                    u32 v[4];
                    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                                 : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                                 : "r"(values + 16 * k * DIM * 2 + piece_offset(lane % 16, n + lane / 16)));
                    mma(sums[n], early[0], early[1], late[0], late[1], v[0], v[1]);
                    mma(sums[n + 1], early[0], early[1], late[0], late[1], v[2], v[3]);
                }
            }
        }

        // Joins the split to a query's partial, where the same lane left the span's earlier splits, and starts anew.
        METHOD void close(u32 r, float* partial, Softmax& running, bool first, bool wanted) {
            const u32 t = threadIdx.x % 4;
            softmax[r].mass += shuffle_xor(softmax[r].mass, 1);
            softmax[r].mass += shuffle_xor(softmax[r].mass, 2);
            float2* columns = (float2*)(partial + first_column()) + t;
            if (wanted && first) {
                running = softmax[r];
                UNROLL for (u32 n = 0; n < COLUMNS / 8; n++) columns[4 * n] = {sums[n][2 * r], sums[n][2 * r + 1]};
            } else if (wanted) {
                const Blend blend = join(running, softmax[r]);
                UNROLL for (u32 n = 0; n < COLUMNS / 8; n++) {
                    const float2 before = columns[4 * n];
                    columns[4 * n] = {blend.of(before.x, sums[n][2 * r]), blend.of(before.y, sums[n][2 * r + 1])};
                }
            }
            if (wanted && t == 0 && first_column() == 0) *(float2*)(partial + DIM) = {running.largest, running.mass};
            softmax[r] = {NO_SCORE, 0.0f};
            UNROLL for (u32 n = 0; n < COLUMNS / 8; n++) sums[n][2 * r] = sums[n][2 * r + 1] = 0.0f;
        }
    };

    INLINE void attend_span(const AttendArgs& args, const Span span, u32 head, bool first_task, u8* memory) {
        const u32* tables = section<u32>(args.pass, args.pass->tables_at);
        const u32 lane = threadIdx.x % LANES, heads = args.state.heads * args.group;

        // This lane's two queries. One past the span's last sees no key.
        u32 lengths[2], query_at[2], partial_at[2], hidden = 0;
        UNROLL for (u32 r = 0; r < 2; r++) {
            const u32 within = team() * 16 + 8 * r + lane / 4;
            const u32 index = span.first_query + min(within, span.queries - 1);
            const u32 row_index = index / args.group, query_head = head * args.group + index % args.group;
            const Row row = rows_of(args.pass)[row_index];
            lengths[r] = within < span.queries ? row.horizon : 0;
            hidden |= row.horizon - (sight_of(args, row).end - sight_of(args, row).first);
            query_at[r] = row_index * heads + query_head;
            partial_at[r] = (row.first_partial + span.partial) * heads + query_head;
        }
        const u32 warp_length = warp_max(max(lengths[0], lengths[1]));
        const bool narrowed = DIM <= 128 && warp_max(hidden) > 0;
        const bool few = span.queries <= uniform(team()) * 16 + 8;

        const Source source{args.state, tables, span, head, memory};
        if (first_task) {
            // The L2 cache is coherent, so it may be warmed even with slots that are about to be written. A list may
            // not be read yet.
            const u32 end = span.direct > 0 ? min(span.end, span.start + 2 * KEYS) : 0;
            ROLLED for (u32 start = span.start; start < end; start += KEYS) Feed::warm(source, start);
            await_inputs();
        }

        Queries queries;
        UNROLL for (u32 r = 0; r < 2; r++) queries.load(r, args.query + u64(query_at[r]) * DIM);
        Feed::fetch(source, span.start);

        Split split;
        Softmax running[2] = {};
        u32 split_start = span.start;
        for (u32 start = span.start; start < span.end; start += KEYS) {
            Feed::advance(source, start);
            __syncthreads();
            if (start < warp_length) {
                const int seen[2] = {int(lengths[0] - start), int(lengths[1] - start)};
                // The row is read again, so that only passes which need it hold registers for it.
                auto sight = [&](u32 r) {
                    const Sight kept = sight_of(args, rows_of(args.pass)[query_at[r] / heads]);
                    return int2{int(kept.first - start), int(kept.end - start)};
                };
                const u8* stage = memory + Feed::stage(start);
                split.take_tile(stage, queries, seen, few, args.scale, args.window, narrowed, sight);
            }
            if (start + KEYS >= min(span.end, split_end(args, split_start))) {
                UNROLL for (u32 r = 0; r < 2; r++) {
                    float* partial = args.partials + u64(partial_at[r]) * (DIM + 4);
                    split.close(r, partial, running[r], split_start == span.start, split_start < lengths[r]);
                }
                split_start = start + KEYS;
            }
            __syncthreads();
        }
    }

    INLINE void attend(const AttendArgs& args) {
        extern __shared__ __align__(128) u8 memory[];
        start_next_kernel();
        const Span* spans = section<Span>(args.pass, args.pass->spans_at);
        const u32 heads = args.state.heads, tasks = args.pass->spans * heads;
        // Every row's list of pools may be empty.
        if (tasks == 0) await_inputs();
        for (u32 task = blockIdx.x; task < tasks; task += gridDim.x) {
            attend_span(args, spans[task / heads], task % heads, task == blockIdx.x, memory);
        }
    }
};

#define ATTEND(dim, Feed)                                                                                            \
    extern "C" __global__ void __launch_bounds__(THREADS, 2) attend_##dim(const __grid_constant__ AttendArgs args) { \
        Attention<dim, Feed<dim>>::attend(args);                                                                     \
    }
