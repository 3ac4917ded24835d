// Paged attention on tensor cores, as partial results that portable/merge.h joins. portable/spans.h gives the order of
// its sums. A block takes one key head of a span of up to 64 queries.
#pragma once

#include "attention_split.cuh"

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

constexpr u32 WARP_QUERIES = 16;

// One of a lane's two, where its warp has a span's from `first` on. Past the span's last, it repeats that.
struct Query {
    Row row;
    // The row's index, and the head among all of the row's.
    u32 index, head;
    bool is_real;

    METHOD Query(const AttendArgs& args, const Span& span, u32 key_head, u32 first, u32 r) {
        const u32 within = first + 8 * r + threadIdx.x % LANES / 4;
        const u32 number = span.first_query + min(within, span.queries - 1);
        index = number / args.group, head = key_head * args.group + number % args.group;
        row = rows_of(args.pass)[index], is_real = within < span.queries;
    }
};

// A `Feed` takes a source and the start of a tile. `warm` brings the tile to the L2 cache, and `fetch` starts this
// thread's copies of it. `finish` completes this thread's part of the `stage` of the tile that was fetched last.
template <u32 DIM, class Feed> struct Attention : Tile<DIM> {
    using Tile<DIM>::KEYS;

    INLINE u32 first_query() { return threadIdx.x / LANES % WARPGROUP * WARP_QUERIES; }

    INLINE void attend_span(const AttendArgs& args, const Span& planned, u32 head, bool first_task, u8* memory) {
        const u32* tables = section<u32>(args.pass, args.pass->tables_at);
        const u32 heads = args.state.heads * args.group;
        const Span span = planned;
        const u16* own[2];
        Sight sights[2];
        UNROLL for (u32 r = 0; r < 2; r++) {
            const Query query(args, span, head, first_query(), r);
            own[r] = args.query + u64(query.index * heads + query.head) * DIM;
            sights[r] = sight_of(args, query.row);
            // A list may be empty.
            sights[r].end = min(sights[r].end, query.row.horizon);
        }

        const Source source{args.state, tables, span, head, memory};
        if (first_task) {
            // The L2 cache is coherent, so it may be warmed even with slots that are about to be written. A list may
            // not be read yet.
            const u32 end = span.direct > 0 ? min(span.end, span.start + 128) : 0;
            ROLLED for (u32 start = span.start; start < end; start += KEYS) Feed::warm(source, start);
            await_inputs();
        }

        Feed::fetch(source, span.start);
        const Queries<DIM> queries(own);
        Split<DIM> split;
        u32 split_start = span.start;
        ROLLED for (u32 start = span.start; start < span.end; start += KEYS) {
            Feed::finish(source);
            publish_shared();
            __syncthreads();
            Feed::fetch(source, start + KEYS);
            split.take_tile(memory, Feed::stage(start), queries, sights, start, args.scale);
            if (start + KEYS >= min(span.end, split_end(args, split_start))) {
                UNROLL for (u32 r = 0; r < 2; r++) {
                    // It is found again, as the loop has no registers for it.
                    const Query query(args, planned, head, first_query(), r);
                    const u64 partial = (query.row.first_partial + planned.partial) * heads + query.head;
                    const Closing closing{query.is_real && split_start < query.row.horizon, split_start == span.start,
                                          start + KEYS >= min(span.end, query.row.horizon)};
                    split.close(r, args.partials + partial * (DIM + 4), args.scale, closing);
                }
                split_start = start + KEYS;
            }
        }
        __syncthreads();
    }

    INLINE void attend(const AttendArgs& args) {
        extern __shared__ __align__(1024) u8 memory[];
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
    extern "C" __global__ void __launch_bounds__(Tile<dim>::THREADS, 2 / Tile<dim>::HALVES)                          \
        attend_##dim(const __grid_constant__ AttendArgs args) {                                                      \
        Attention<dim, Feed<dim>>::attend(args);                                                                     \
    }
