/* From a stream's bits to its blocks of coefficients.
 *
 * Each look-up must wait for the one before, so one reader leaves most of a core idle. Several lanes therefore read
 * a stretch each, in one loop. All but the first start blindly, as if an MCU began there. They read nonsense at
 * first, but Huffman codes soon fall into step. A lane counts only from an MCU that starts at the very bit where
 * the true reading has arrived, so the result is always that of one reader. So are the errors: damage is only
 * marked in its block, and is noticed if the true reading gets that far. */
#include "huffman.h"

#define LANES 5
#define BURST 48 /* look-ups in each lane between two checks of its limits */
#define MAX_BURSTS 512
#define BURST_BLOCKS (MCU_BLOCKS + BURST) /* each look-up may end a block */
#define LANE_BLOCKS 3000 /* more than a stretch, for where the picture is plainer than expected */
#define CLEARED_BLOCKS 64 /* at a time */
#define SINGLE_MCUS 16 /* read at a time without lanes */

/* A lane's stretch is short enough to stay in the CPU's cache, and long enough to be worth starting. */
#define STRETCH_BLOCKS 768
#define MAX_STRETCH_BITS (MAX_BURSTS * BURST * 6)
#define LEAST_MCUS 12
#define LEAST_BITS 1500
#define OVERLAP_MCUS 4 /* about what it takes to fall into step */

_Static_assert(BURST * MAX_SYMBOL_BITS / 8 + 8 <= STREAM_PADDING / 2, "a burst must stay within the padding");

/* A bit of the stream, and the coefficient that is read there. */
typedef struct {
    size_t bit, next;
} Place;

struct Lanes {
    Block blocks[LANES][LANE_BLOCKS];
    Block singles[(SINGLE_MCUS + SPARE_BLOCKS) * MCU_BLOCKS]; /* for what is read without lanes */

    /* For each coefficient from the start of an MCU on: its table, that one's width, and where its block ends.
     * Looking these up spares the branches between blocks, which could not be predicted. */
    const Window *windows[64 * BURST_BLOCKS];
    uint8_t shifts[64 * BURST_BLOCKS];
    uint16_t ends[64 * BURST_BLOCKS];
    const Huffman *tables[BURST_BLOCKS][2];
    int has_windows;

    Place places[MAX_BURSTS + 1][LANES]; /* before and after each burst */
    int bursts, are_blind;
    int lane, burst; /* the next place to try for joining; `lane` is LANES when none is left */
};

INLINE size_t mcu_size(const Scan *scan) { return 64 * (size_t)scan->block_count; }

INLINE const Window *ac_window(const Huffman *table, uint64_t bits, size_t next) {
    return (UNLIKELY(next >= LATE) ? table->late_windows : table->windows) + (bits >> (64 - AC_WINDOW));
}

/* Reads on to the end of an MCU, and gives its bit. `next` counts from its start, and what is unread must be zero. */
INLINE size_t finish_mcu_body(const Scan *scan, Place place, Block *blocks, Widen *widen) {
    const uint8_t *data = scan->stream.data;
    size_t bit = place.bit, next = place.next % 64;
    for (int index = (int)(place.next / 64); index < scan->block_count; index++, next = 0) {
        const Huffman *dc = scan->tables[index][0], *ac = scan->tables[index][1];
        int16_t *block = blocks[index];
        uint64_t bits = peek(data, bit);
        if (!next && !take_window(&dc->windows[bits >> (64 - DC_WINDOW)], &bits, block, &next, 64, widen))
            bits = peek(data, bit += take_symbol(dc, bits, block, &next));
        while (next < 64) {
            /* There are bits enough for the look-up, which then need not wait for more. */
            const Window *window = ac_window(ac, bits, next);
            bits = peek(data, bit += bits_taken(bits));
#pragma GCC unroll 4
            for (int turn = 1; turn < TURNS; turn++, window = ac_window(ac, bits, next)) {
                if (!take_window(window, &bits, block, &next, 64, widen)) {
                    bit += bits_taken(bits);
                    bits = peek(data, bit += take_symbol(ac, peek(data, bit), block, &next));
                }
                if (next == 64) break;
            }
        }
        bit += bits_taken(bits);
    }
    if (bit > scan->end_bit) blocks[0][0] = DAMAGED_BLOCK;
    return bit;
}

/* Takes each lane BURST look-ups further. */
INLINE void burst_body(const Scan *scan, const Place *from, Place *to, Widen *widen) {
    Lanes *lanes = scan->lanes;
    const uint8_t *data = scan->stream.data;
    /* Registers suffice only for what every look-up waits for, so the rest is kept out of them. */
    int16_t *volatile mcus[LANES];
    volatile size_t starts[LANES];
    size_t next[LANES];
    uint64_t bits[LANES];
#pragma GCC unroll 8
    for (int lane = 0; lane < LANES; lane++) {
        next[lane] = (uint32_t)from[lane].next % (uint32_t)mcu_size(scan);
        mcus[lane] = (int16_t *)lanes->blocks[lane] + from[lane].next - next[lane];
        starts[lane] = from[lane].bit, bits[lane] = 1;
    }
    for (volatile int left = BURST / TURNS; left; left--) {
#pragma GCC unroll 8
        for (int lane = 0; lane < LANES; lane++) bits[lane] = peek(data, starts[lane] += bits_taken(bits[lane]));
#pragma GCC unroll 32
        for (int step = 0; step < TURNS * LANES; step++) {
            int lane = step % LANES;
            const Window *window = lanes->windows[next[lane]] + (bits[lane] >> lanes->shifts[next[lane]]);
            if (UNLIKELY(!take_window(window, &bits[lane], mcus[lane], &next[lane], lanes->ends[next[lane]], widen))) {
                const Huffman *table = lanes->tables[next[lane] / 64][next[lane] % 64 > 0];
                size_t bit = starts[lane] + bits_taken(bits[lane]);
                bit += take_symbol(table, peek(data, bit), mcus[lane], &next[lane]);
                bits[lane] = peek(data, starts[lane] = bit);
            }
        }
    }
#pragma GCC unroll 8
    for (int lane = 0; lane < LANES; lane++) {
        to[lane].bit = starts[lane] + bits_taken(bits[lane]);
        to[lane].next = (size_t)(mcus[lane] - (int16_t *)lanes->blocks[lane]) + next[lane];
    }
}

#if HAS_AVX2
AVX2 static size_t vector_finish_mcu(const Scan *scan, Place place, Block *blocks) {
    return finish_mcu_body(scan, place, blocks, vector_widen);
}

AVX2 static void vector_burst(const Scan *scan, const Place *from, Place *to) { burst_body(scan, from, to, vector_widen); }
#endif

static size_t finish_mcu(const Scan *scan, Place place, Block *blocks) {
#if HAS_AVX2
    if (use_avx2) return vector_finish_mcu(scan, place, blocks);
#endif
    return finish_mcu_body(scan, place, blocks, portable_widen);
}

static void burst(const Scan *scan, const Place *from, Place *to) {
#if HAS_AVX2
    if (use_avx2) vector_burst(scan, from, to);
    else
#endif
        burst_body(scan, from, to, portable_widen);
}

static void list_windows(const Scan *scan) {
    Lanes *lanes = scan->lanes;
    for (int block = 0; block < BURST_BLOCKS; block++) {
        const Huffman *const *tables = scan->tables[block % scan->block_count];
        memcpy(lanes->tables[block], tables, sizeof *lanes->tables);
        const Huffman *ac = tables[1];
        for (int at = 0; at < 64; at++) {
            lanes->windows[64 * block + at] = at < LATE ? ac->windows : ac->late_windows;
            lanes->ends[64 * block + at] = (uint16_t)(64 * block + 64);
        }
        memset(lanes->shifts + 64 * block, 64 - AC_WINDOW, 64);
        lanes->windows[64 * block] = tables[0]->windows, lanes->shifts[64 * block] = 64 - DC_WINDOW;
    }
    lanes->has_windows = 1;
}

/* Runs the lanes from their first places, until each has reached its goal's bit or coefficient, or one can go no further. */
static void run_lanes(const Scan *scan, const Place goals[LANES]) {
    Lanes *lanes = scan->lanes;
    size_t cleared[LANES] = {0}, end_bit = 8 * (scan->stream.size + STREAM_PADDING / 2);
    if (!lanes->has_windows) list_windows(scan);
    lanes->lane = lanes->burst = 0;
    for (lanes->bursts = 0;; lanes->bursts++) {
        Place *places = lanes->places[lanes->bursts];
        int is_done = 1, is_stuck = lanes->bursts == MAX_BURSTS;
        for (int lane = 0; lane < LANES; lane++) {
            size_t needed = places[lane].next / 64 + BURST_BLOCKS;
            for (; cleared[lane] < needed; cleared[lane] += CLEARED_BLOCKS)
                memset(lanes->blocks[lane] + cleared[lane], 0, CLEARED_BLOCKS * sizeof(Block));
            is_stuck |= (needed + BURST + CLEARED_BLOCKS > LANE_BLOCKS) | (places[lane].bit > end_bit);
            is_done &= (places[lane].bit >= goals[lane].bit) | (places[lane].next >= goals[lane].next);
        }
        if (is_done || is_stuck) return;
        burst(scan, places, places + LANES);
    }
}

/* The first start of an MCU from this place of a lane on. `mcu` takes what is read on the way. */
static Place mcu_start(const Scan *scan, Place place, Block *mcu) {
    size_t within = place.next % mcu_size(scan);
    if (!within) return place;
    return (Place){finish_mcu(scan, (Place){place.bit, within}, mcu), place.next - within + mcu_size(scan)};
}

/* Makes the next lane's MCUs the ready ones, from this coefficient up to its last place within the interval. */
static void join(Scan *scan, size_t first) {
    Lanes *lanes = scan->lanes;
    Block *blocks = lanes->blocks[lanes->lane];
    int burst = lanes->bursts;
    while (lanes->places[burst][lanes->lane].bit > scan->end_bit) burst--;
    Place end = lanes->places[burst][lanes->lane];
    end = mcu_start(scan, end, blocks + end.next / mcu_size(scan) * (size_t)scan->block_count);
    scan->ready = blocks + first / 64, scan->ready_count = (int)((end.next - first) / mcu_size(scan));
    scan->bit = end.bit;
    lanes->lane++, lanes->burst = 0;
}

/* Reads up to `count` MCUs without lanes, while they start before `end_bit`. */
static void read_singly(Scan *scan, int count, size_t end_bit) {
    Block *mcu = scan->ready = scan->lanes->singles;
    end_bit = MIN(end_bit, scan->end_bit + 1);
    for (; scan->ready_count < MIN(count, SINGLE_MCUS) && scan->bit < end_bit; scan->ready_count++, mcu += scan->block_count) {
        memset(mcu, 0, (size_t)scan->block_count * sizeof *mcu);
        scan->bit = finish_mcu(scan, (Place){scan->bit, 0}, mcu);
    }
}

/* Joins the next lane if it is in step here, or else reads on towards a place where it may be. */
static void approach_lane(Scan *scan) {
    Lanes *lanes = scan->lanes;
    for (; lanes->burst <= lanes->bursts; lanes->burst++) {
        Place place = lanes->places[lanes->burst][lanes->lane];
        if (lanes->burst < lanes->bursts && lanes->places[lanes->burst + 1][lanes->lane].bit <= scan->bit) continue;
        if (place.bit > scan->end_bit) break;
        place = mcu_start(scan, place, lanes->singles);
        if (place.bit > scan->end_bit) break;
        if (place.bit < scan->bit) continue;
        if (place.bit == scan->bit) join(scan, place.next);
        else read_singly(scan, SINGLE_MCUS, place.bit);
        return;
    }
    lanes->lane++, lanes->burst = 0;
}

/* The first wanted MCU from this one on, which may lie below the wanted rows. */
static int next_wanted(const Scan *scan, int mcu) {
    int row = mcu / scan->mcus_across, column = mcu % scan->mcus_across;
    if (column >= scan->columns.end) row++, column = 0;
    return row * scan->mcus_across + MAX(column, scan->columns.first);
}

/* Where the wanted MCUs of an interval end. It must have some. */
static int wanted_end(const Scan *scan, int interval) {
    int last = MIN((interval + 1) * scan->interval, scan->rows.end * scan->mcus_across) - 1;
    int row = last / scan->mcus_across, column = last % scan->mcus_across;
    if (column < scan->columns.first) row--, column = scan->columns.end;
    return row * scan->mcus_across + MIN(column + 1, scan->columns.end);
}

/* Starts a lane at each of the next wanted intervals, which needs no guess. Spare lanes repeat the last. */
static void start_at_restarts(Scan *scan) {
    Place goals[LANES];
    for (int lane = 0, interval = scan->position / scan->interval; lane < LANES; lane++) {
        scan->lanes->places[0][lane] = (Place){8 * scan->stream.starts[interval], 0};
        goals[lane] = (Place){8 * scan->stream.starts[interval + 1],
                              (size_t)(wanted_end(scan, interval) - interval * scan->interval) * mcu_size(scan)};
        int next = next_wanted(scan, (interval + 1) * scan->interval);
        if (next < scan->rows.end * scan->mcus_across) interval = next / scan->interval;
    }
    scan->lanes->are_blind = 0;
    run_lanes(scan, goals);
}

/* Shares out what is still wanted of this interval, or a part of it. Gives 0 if that is too little. */
static int start_blindly(Scan *scan) {
    if (scan->end_bit - scan->bit < LANES * LEAST_BITS) return 0;
    int wanted = wanted_end(scan, scan->position / scan->interval) - scan->position;
    int rounds = CEIL_DIV(wanted, LANES * STRETCH_BLOCKS / scan->block_count), share = wanted / (rounds * LANES);
    double mcu_bits = (double)(scan->end_bit - scan->bit) / (scan->interval_end - scan->position);
    if (share < LEAST_MCUS || share * mcu_bits < LEAST_BITS) return 0;
    size_t stretch = (size_t)MIN(share * mcu_bits, MAX_STRETCH_BITS), overlap = (size_t)MIN(OVERLAP_MCUS * mcu_bits, stretch);
    Place goals[LANES];
    for (size_t lane = 0; lane < LANES; lane++) {
        scan->lanes->places[0][lane] = (Place){scan->bit + lane * stretch, 0};
        goals[lane] = (Place){lane + 1 < LANES ? scan->bit + (lane + 1) * stretch + overlap : 0, SIZE_MAX};
    }
    scan->lanes->are_blind = 1;
    run_lanes(scan, goals);
    return 1;
}

/* Reads on, perhaps making some MCUs ready. Those up to `end` are sure to be needed. */
static void read_ahead(Scan *scan, int end) {
    int has_lanes = scan->lanes->lane < LANES;
    if (has_lanes && scan->lanes->are_blind) approach_lane(scan);
    else if (!has_lanes && start_blindly(scan)) join(scan, 0);
    else read_singly(scan, end - scan->position, SIZE_MAX);
}

/* Moves past so many ready MCUs, turning their DC differences into values. Gives whether they are sound. */
static int pass_mcus(Scan *scan, int count) {
    int is_damaged = 0, block_count = scan->block_count, luma_count = block_count == 1 ? 1 : block_count - 2;
    int16_t luma = scan->predictions[0], blue = scan->predictions[1], red = scan->predictions[2];
    Block *mcu = scan->ready;
    for (int left = count; left; left--, mcu += block_count) {
        for (int index = 0; index < luma_count; index++) {
            is_damaged |= mcu[index][0] == DAMAGED_BLOCK;
            mcu[index][0] = luma = (int16_t)(luma + mcu[index][0]);
        }
        if (block_count == 1) continue;
        is_damaged |= (mcu[luma_count][0] == DAMAGED_BLOCK) | (mcu[luma_count + 1][0] == DAMAGED_BLOCK);
        mcu[luma_count][0] = blue = (int16_t)(blue + mcu[luma_count][0]);
        mcu[luma_count + 1][0] = red = (int16_t)(red + mcu[luma_count + 1][0]);
    }
    scan->predictions[0] = luma, scan->predictions[1] = blue, scan->predictions[2] = red;
    scan->ready = mcu, scan->ready_count -= count, scan->position += count;
    return !is_damaged;
}

static void jump_to_interval(Scan *scan, int interval) {
    scan->position = interval * scan->interval;
    scan->interval_end = MIN(scan->position + scan->interval, scan->mcu_count);
    scan->bit = 8 * scan->stream.starts[interval], scan->end_bit = 8 * scan->stream.starts[interval + 1];
    scan->ready_count = 0;
    memset(scan->predictions, 0, sizeof scan->predictions);
    Lanes *lanes = scan->lanes;
    if (lanes->are_blind || (lanes->lane < LANES && lanes->places[0][lanes->lane].bit != scan->bit)) lanes->lane = LANES;
    size_t bits = scan->end_bit - scan->bit;
    int suits_lane = bits >= LEAST_BITS && bits <= MAX_STRETCH_BITS && scan->interval * scan->block_count <= 2 * STRETCH_BLOCKS;
    if (lanes->lane == LANES && suits_lane && next_wanted(scan, scan->interval_end) < scan->rows.end * scan->mcus_across)
        start_at_restarts(scan);
    if (lanes->lane < LANES) join(scan, 0);
}

Status read_mcus(Scan *scan, Span wanted, const Block **blocks, int *count) {
    if (wanted.first >= scan->interval_end) jump_to_interval(scan, wanted.first / scan->interval);
    int end = MIN(wanted.end, scan->interval_end);
    while (scan->position <= wanted.first) {
        while (!scan->ready_count) read_ahead(scan, end);
        *blocks = scan->ready;
        *count = MIN(scan->ready_count, (scan->position < wanted.first ? wanted.first : end) - scan->position);
        if (!pass_mcus(scan, *count)) return DAMAGED;
    }
    return OK;
}

Status open_scan(Workspace *workspace, const Jpeg *jpeg, Span columns, Span rows, Scan *scan) {
    int mcu_count = jpeg->mcus_across * jpeg->mcus_down;
    *scan = (Scan){.mcus_across = jpeg->mcus_across, .mcu_count = mcu_count, .columns = columns, .rows = rows};
    scan->interval = jpeg->restart_interval ? jpeg->restart_interval : mcu_count;
    Status status = jpeg_unstuff(workspace, jpeg, (size_t)CEIL_DIV(mcu_count, scan->interval), &scan->stream);
    if (status) return status;
    /* A block takes at least two bits, so a small file cannot make us allocate a large image. */
    if ((size_t)mcu_count * (size_t)(jpeg->components->across * jpeg->components->down) > 4 * jpeg->file_size) return DAMAGED;
    for (const Component *component = jpeg->components; component < jpeg->components + jpeg->component_count; component++) {
        const Huffman *dc, *ac;
        if ((status = huffman_tables(workspace, component->dc_spec, 0, &dc))) return status;
        if ((status = huffman_tables(workspace, component->ac_spec, 1, &ac))) return status;
        for (int left = component->across * component->down; left; left--, scan->block_count++)
            scan->tables[scan->block_count][0] = dc, scan->tables[scan->block_count][1] = ac;
    }
    if (!(scan->lanes = reserve(&workspace->buffers[COEFFICIENTS], sizeof(Lanes)))) return NO_MEMORY;
    scan->lanes->has_windows = scan->lanes->are_blind = 0, scan->lanes->lane = LANES;
    return OK;
}
