// Expands a tile's head copies and spans on the device. After a change, run build.py.
//
// A row (one head of one token) is cut into segments of at most SEGMENT bytes, and a head copy's
// segments are numbered in packed order. A warp takes 32 of them at a time, a bundle: each thread
// locates one, and then all threads move them together. So the work is even whatever the shapes
// of head copies and spans, and the divisions are paid once a segment.

typedef unsigned int u32;
typedef unsigned long long u64;

// These constants and the four structs mirror step.rs and layout/tile.rs.
constexpr u32 SEGMENT = 256;
constexpr u32 INLINE_WORDS = 120;
constexpr u32 SRC = 1, DST = 2;

struct Place {
    u64 address, block, head, token;
};

struct HeadCopy {
    Place src, dst;
    u32 heads, head_bytes, number, token_major, row_segments, first_bundle;
};

struct Span {
    u32 src_block, dst_block, src_token, dst_token, tokens, position, before;
};

struct Params {
    // The head copies and then the spans. If null, they are in `words`.
    const u64 *uploaded;
    u32 copies, spans, tokens, bundles, usual_tokens, packed;
    // If set, a span is only its two blocks. It starts them, with the usual tokens or the rest.
    u32 regular, first_position;
    u64 words[INLINE_WORDS];
};

static_assert(sizeof(HeadCopy) == 88 && sizeof(Span) == 28 && sizeof(Params) == 1000,
              "see step.rs");

constexpr u32 WARP = 32, ALL = ~0u;
constexpr u32 DEPTH = 4;

struct Segment {
    u64 src, dst;
    // No bytes past the head copy's end. `offset` is the segment's place in its row.
    u32 bytes, offset;
    u32 number, head, position;
};

// The last index in [low, high) whose key is at most `value`.
template <typename Key> __device__ u32 search(u32 low, u32 high, u32 value, Key key) {
    while (high - low > 1) {
        u32 middle = (low + high) / 2;
        if (key(middle) <= value) low = middle;
        else high = middle;
    }
    return low;
}

// The span that holds one of the step's tokens. Its `before` counts from the step's first.
__device__ __forceinline__ Span span_of(const Params &params, const void *all, u32 token) {
    u32 guess = min(token / params.usual_tokens, params.spans - 1);
    if (params.regular) {
        uint2 blocks = ((const uint2 *)all)[guess];
        u32 before = guess * params.usual_tokens;
        u32 tokens = min(params.usual_tokens, params.tokens - before);
        return {blocks.x, blocks.y, 0, 0, tokens, params.first_position + before, before};
    }
    // Most spans are whole blocks even so, and then the guess is at most one out.
    const Span *spans = (const Span *)all;
    u32 origin = spans[0].before, low = guess, high = min(guess + 2, params.spans);
    auto before = [=](u32 at) { return spans[at].before - origin; };
    if (before(low) > token) low = 0;
    if (high < params.spans && before(high) <= token) high = params.spans;
    Span span = spans[search(low, high, token, before)];
    span.before -= origin;
    return span;
}

__device__ __forceinline__ Segment locate(const Params &params, const HeadCopy *copies,
                                          u32 bundle) {
    const HeadCopy &copy =
        copies[search(0, params.copies, bundle, [=](u32 at) { return copies[at].first_bundle; })];

    u32 index = (bundle - copy.first_bundle) * WARP + threadIdx.x % WARP;
    u32 row = index / copy.row_segments, offset = index % copy.row_segments * SEGMENT;
    if (row >= params.tokens * copy.heads) return {};

    Span span = span_of(params, copies + params.copies, row / copy.heads);
    u32 in_cell = row - span.before * copy.heads;
    u32 width = copy.token_major ? copy.heads : span.tokens;
    u32 outer = in_cell / width, inner = in_cell % width;
    u32 head = copy.token_major ? inner : outer, token = copy.token_major ? outer : inner;

    auto address = [&](u32 end, const Place &place, u32 block, u32 first_token) {
        if (params.packed == end) return place.address + (u64)row * copy.head_bytes + offset;
        return place.address + block * place.block + head * place.head +
               (first_token + token) * place.token + offset;
    };
    return {address(SRC, copy.src, span.src_block, span.src_token),
            address(DST, copy.dst, span.dst_block, span.dst_token),
            min(copy.head_bytes - offset, SEGMENT),
            offset,
            copy.number,
            head,
            span.position + token};
}

template <typename Visit> __device__ void for_each_bundle(const Params &params, Visit visit) {
    // NVRTC 12.0 miscompiles a choice between a pointer into the parameters and another.
    __shared__ u64 words[INLINE_WORDS];
    if (!params.uploaded) {
        u32 bytes =
            params.copies * sizeof(HeadCopy) + params.spans * (params.regular ? 8 : sizeof(Span));
        for (u32 at = threadIdx.x; at * 8 < bytes; at += blockDim.x) words[at] = params.words[at];
        __syncthreads();
    }
    const HeadCopy *copies = (const HeadCopy *)(params.uploaded ? params.uploaded : words);
    u32 warps = blockDim.x / WARP;
    for (u32 bundle = blockIdx.x * warps + threadIdx.x / WARP; bundle < params.bundles;
         bundle += gridDim.x * warps)
        visit(locate(params, copies, bundle));
}

// A thread's place in a bundle that is cut into units of T. Neighbouring threads take neighbouring
// units of a segment, which is padded to a power of two of them.
struct Unit {
    // The thread that located the segment.
    u32 owner;
    // In bytes, from the segment's start.
    u32 offset;
    bool inside;

    template <typename T> __device__ __forceinline__ T *at(u64 segment) const {
        return (T *)(__shfl_sync(ALL, segment, owner) + offset);
    }
};

// Shows `visit` DEPTH units at a time, so that each thread has that many loads in flight.
// FULL says that every segment has SEGMENT bytes, which saves half of the instructions.
template <typename T, bool FULL, typename Visit>
__device__ __forceinline__ void for_each_unit(const Segment &mine, Visit visit) {
    u32 widest = FULL ? SEGMENT : __shfl_sync(ALL, mine.offset ? SEGMENT : mine.bytes, 0);
    u32 shift = 32 - __clz(widest / (u32)sizeof(T) - 1);
#pragma unroll 1
    for (u32 first = 0; first < WARP << shift; first += WARP * DEPTH) {
        Unit units[DEPTH];
#pragma unroll
        for (u32 turn = 0; turn < DEPTH; turn++) {
            u32 index = first + turn * WARP + threadIdx.x % WARP, owner = index >> shift;
            u32 offset = (index & ((1 << shift) - 1)) * (u32)sizeof(T);
            bool inside = FULL || ((offset < __shfl_sync(ALL, mine.bytes, owner)) & (owner < WARP));
            units[turn] = {owner, offset, inside};
        }
        visit(units);
    }
}

template <typename T> __device__ __forceinline__ void load(T *held, const Unit *units, u64 segment) {
#pragma unroll
    for (u32 turn = 0; turn < DEPTH; turn++) {
        const T *from = units[turn].at<T>(segment);
        held[turn] = units[turn].inside ? __ldcg(from) : T{};
    }
}

template <typename T> __device__ __forceinline__ void store(T *held, const Unit *units, u64 segment) {
#pragma unroll
    for (u32 turn = 0; turn < DEPTH; turn++) {
        T *to = units[turn].at<T>(segment);
        if (units[turn].inside) __stcg(to, held[turn]);
    }
}

template <typename T, bool FULL = false> __device__ __forceinline__ void move(const Segment &mine) {
    for_each_unit<T, FULL>(mine, [&](const Unit *units) {
        T held[DEPTH];
        load(held, units, mine.src);
        store(held, units, mine.dst);
    });
}

__device__ __forceinline__ bool is_aligned(const Segment &mine, u32 bytes) {
    return __all_sync(ALL, ((u32)mine.src | (u32)mine.dst | mine.bytes) % bytes == 0);
}

__device__ __forceinline__ void move_narrow(const Segment &mine) {
    if (is_aligned(mine, 4)) move<u32>(mine);
    else move<unsigned char>(mine);
}

extern "C" __global__ void __launch_bounds__(1024) gather(const __grid_constant__ Params params) {
    for_each_bundle(params, [](const Segment &mine) {
        if (!is_aligned(mine, 16)) move_narrow(mine);
        else if (__all_sync(ALL, mine.bytes == SEGMENT)) move<uint4, true>(mine);
        else move<uint4>(mine);
    });
}

// The checksum is that of backend/digest.rs.
constexpr u64 GOLDEN = 0x9E3779B97F4A7C15ull;

__device__ u64 mix(u64 value) {
    value = (value ^ value >> 32) * 0xD6E8FEB86659FD93ull;
    return value ^ value >> 32;
}

__device__ u64 little_endian(u64 address, u32 bytes) {
    if (bytes >= 8 && address % 8 == 0) return __ldcg((const u64 *)address);
    u64 word = 0;
    for (u32 at = 0; at < min(bytes, 8); at++)
        word |= (u64)__ldcg((const unsigned char *)address + at) << 8 * at;
    return word;
}

// A thread's share of an aligned bundle's checksum. `salt` is that of its segment's first word.
__device__ __forceinline__ u64 sum_wide(const Segment &mine, u64 salt, u32 end, bool copies) {
    u64 sum = 0;
    for_each_unit<ulonglong2, false>(mine, [&](const Unit *units) {
        ulonglong2 held[DEPTH];
        if (copies || end == SRC) load(held, units, mine.src);
        if (copies) store(held, units, mine.dst);
        // After a copy this comes from the cache.
        if (end == DST) load(held, units, mine.dst);
#pragma unroll
        for (u32 turn = 0; turn < DEPTH; turn++) {
            u64 first = __shfl_sync(ALL, salt, units[turn].owner) + units[turn].offset / 8 * GOLDEN;
            if (units[turn].inside)
                sum += mix(held[turn].x ^ first) + mix(held[turn].y ^ (first + GOLDEN));
        }
    });
    return sum;
}

__device__ __forceinline__ u64 sum_narrow(const Segment &mine, u64 salt, u32 end, bool copies) {
    static_assert(SEGMENT == 8 * WARP, "a thread takes one word of each segment");
    if (copies) move_narrow(mine);
    // The words that a thread sums are not those that it wrote.
    __syncwarp();
    u32 at = threadIdx.x % WARP * 8;
    u64 sum = 0;
#pragma unroll 1
    for (u32 owner = 0; owner < WARP; owner++) {
        u64 address = __shfl_sync(ALL, end == SRC ? mine.src : mine.dst, owner);
        u64 word_salt = __shfl_sync(ALL, salt, owner) + at / 8 * GOLDEN;
        u32 bytes = __shfl_sync(ALL, mine.bytes, owner);
        if (at < bytes) sum += mix(little_endian(address + at, bytes - at) ^ word_salt);
    }
    return sum;
}

// Adds one end's checksum to `*total`, and copies the tile on the way if `copies` is set.
extern "C" __global__ void __launch_bounds__(1024)
    digest(const __grid_constant__ Params params, u32 end, u32 copies, u64 *total) {
    u64 sum = 0;
    for_each_bundle(params, [&](const Segment &mine) {
        u64 salt = mix((u64)mine.number << 48 | (u64)mine.head << 24 | mine.position);
        salt += (mine.offset / 8 + 1) * GOLDEN;
        if (is_aligned(mine, 16)) sum += sum_wide(mine, salt, end, copies);
        else sum += sum_narrow(mine, salt, end, copies);
    });
    // Every block adds to one address, so each does that once.
    __shared__ u64 of_warps[WARP];
    for (u32 apart = WARP / 2; apart > 0; apart /= 2) sum += __shfl_down_sync(ALL, sum, apart);
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = sum;
    __syncthreads();
    if (threadIdx.x > 0) return;
    for (u32 warp = 1; warp < blockDim.x / WARP; warp++) sum += of_warps[warp];
    atomicAdd(total, sum);
}

// Hands a checksum to the host, and clears it for the next.
extern "C" __global__ void collect(u64 *total, u64 *host) {
    *host = *total;
    *total = 0;
}

// Fetches a description from pinned memory. A copy engine could be busy with an engine's transfers.
extern "C" __global__ void upload(const uint4 *from, uint4 *to, u32 count) {
    for (u32 at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x)
        to[at] = from[at];
}
