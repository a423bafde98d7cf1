/* Entropy decoding. Its cost is the chain of table look-ups, so each look-up takes several symbols. */
#ifndef FLASH_HUFFMAN_H
#define FLASH_HUFFMAN_H

#include "jpeg.h"

#pragma GCC visibility push(hidden)

#define WINDOW 11    /* bits per AC look-up */
#define DC_WINDOW 8
#define MAX_VALUE_BITS 11
#define END_OF_BLOCK 64 /* as a step, it leaves the block from anywhere */
#define LAST 63

/* What one window of bits holds. Steps count coefficients. A first step that reaches the block's last
 * coefficient means that the entry does not apply, and one symbol must be read by itself. */
typedef struct {
    uint8_t bits, first_step, step; /* for decoding one or two symbols */
    int8_t first_value, value;
    uint8_t skip_bits, skip_first_step, skip_step; /* for stepping over as many as there are */
} Window;

typedef struct {
    uint16_t codes[1 << WINDOW]; /* length << 8 | symbol; 0 for a longer code */
    uint32_t limits[17];         /* the first 16-bit pattern above the codes of each length */
    int32_t offsets[17];
    uint8_t spec[16 + 256];
    int spec_size, is_ac;
    uint64_t last_used;
    Window windows[1 << WINDOW];
} Huffman;

/* The tables for a DHT entry, which stay valid for five more calls. Most data sets share a few. */
Status huffman_tables(Workspace *workspace, const uint8_t *spec, int is_ac, const Huffman **tables);

typedef struct {
    const uint8_t *next;
    uint64_t bits; /* from the top */
    unsigned count;
} Reader;

/* Leaves at least 56 bits. */
INLINE void refill(Reader *reader) {
    uint64_t word;
    memcpy(&word, reader->next, sizeof word);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    reader->bits |= word >> reader->count;
    reader->next += (63 - reader->count) >> 3;
    reader->count |= 56;
}

INLINE void consume(Reader *reader, unsigned count) {
    reader->bits <<= count;
    reader->count -= count;
}

/* The signed number in the top `size` bits. */
INLINE int top_value(uint64_t bits, unsigned size) {
    int value = (int)(bits >> 1 >> (63 - size)), negative = (int)(~(int64_t)bits >> 63);
    return value - (negative & ((1 << size) - 1));
}

/* Reads a symbol and its value, at most 27 bits. Gives -1 for a pattern that is no code. */
INLINE int read_symbol(Reader *reader, const Huffman *table, int window, int *value) {
    unsigned code = table->codes[reader->bits >> (64 - window)], length = code >> 8, symbol = code & 255;
    if (UNLIKELY(!code)) {
        uint32_t pattern = (uint32_t)(reader->bits >> 48);
        for (length = (unsigned)window + 1; length <= 16 && pattern >= table->limits[length];) length++;
        if (length > 16) return -1;
        symbol = table->spec[table->offsets[length] + (int32_t)(pattern >> (16 - length))];
    }
    *value = top_value(reader->bits << length, symbol & 15);
    consume(reader, length + (symbol & 15));
    return (int)symbol;
}

INLINE unsigned step_of(unsigned symbol) { return symbol & 15 || symbol == 0xF0 ? (symbol >> 4) + 1 : END_OF_BLOCK; }

/* In both loops a window is looked up before the refill, which keeps the refill off the critical path.
 * They are entered with at least WINDOW bits, and give 0 for damage. */
#define NEXT_WINDOW (&table->windows[reader->bits >> (64 - WINDOW)])

INLINE int decode_ac(Reader *reader, const Huffman *table, int16_t *block) {
    for (size_t at = 0;;) {
        const Window *window = NEXT_WINDOW;
        refill(reader);
#pragma GCC unroll 4
        for (int turn = 0; turn < 4; turn++) {
            if (turn) window = NEXT_WINDOW;
            size_t first = at + window->first_step;
            if (UNLIKELY(first >= LAST)) goto one_symbol;
            consume(reader, window->bits);
            at += window->step;
            block[NATURAL_ORDER[first]] = window->first_value;
            block[NATURAL_ORDER[at]] = window->value;
            if (at >= LAST) return 1;
        }
        continue;
    one_symbol:
        refill(reader);
        int value, symbol = read_symbol(reader, table, WINDOW, &value);
        if (UNLIKELY(symbol < 0)) return 0;
        at += step_of((unsigned)symbol);
        block[NATURAL_ORDER[at]] = (int16_t)value;
        if (at >= LAST) return 1;
    }
}

INLINE int skip_ac(Reader *reader, const Huffman *table) {
    for (size_t at = 0;;) {
        const Window *window = NEXT_WINDOW;
        refill(reader);
#pragma GCC unroll 2
        for (int turn = 0; turn < 2; turn++) {
            if (turn) window = NEXT_WINDOW;
            if (UNLIKELY(at + window->skip_first_step >= LAST)) goto one_symbol;
            consume(reader, window->skip_bits);
            at += window->skip_step;
            if (at >= LAST) return 1;
        }
        continue;
    one_symbol:
        refill(reader);
        int value, symbol = read_symbol(reader, table, WINDOW, &value);
        if (UNLIKELY(symbol < 0)) return 0;
        at += step_of((unsigned)symbol);
        if (at >= LAST) return 1;
    }
}

#pragma GCC visibility pop
#endif
