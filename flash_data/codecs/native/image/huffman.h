/* Entropy decoding, one look-up at a time. A look-up takes several symbols, and needs no branch for them. */
#ifndef FLASH_HUFFMAN_H
#define FLASH_HUFFMAN_H

#include "jpeg.h"

#pragma GCC visibility push(hidden)

#define AC_WINDOW 11 /* bits per look-up */
#define DC_WINDOW 8
#define TURNS 3 /* look-ups that one `peek` serves */
#define TURN_BITS (57 / TURNS)
#define MAX_VALUE_BITS 11
#define MAX_SYMBOL_BITS (16 + MAX_VALUE_BITS)
#define END_OF_BLOCK 64 /* as a step, it leaves the block from anywhere */
#define LEADING 4
#define LATE (64 - LEADING) /* from this coefficient on, a leading symbol might be the block's last */

/* What one window of bits holds: whole symbols for the next few coefficients, and then the code and sign of one more.
 * That one's value is all the bits taken, as a number, plus `offset`, so it may reach beyond the window. */
typedef struct {
    int8_t leading[LEADING];
    uint8_t bits; /* 0 for a long code */
    uint8_t step; /* in coefficients */
    uint16_t offset;
} Window;

struct Huffman {
    Window windows[1 << AC_WINDOW], late_windows[1 << AC_WINDOW]; /* the latter hold one symbol */
    uint32_t limits[17]; /* the first 16-bit pattern above the codes of each length */
    int32_t offsets[17];
    uint8_t spec[16 + 256];
    uint16_t codes[256]; /* by the first 8 bits: length << 8 | symbol, or 0 for a longer code */
    int spec_size, is_ac;
    uint64_t last_used;
};

/* The tables for a DHT entry, which stay valid for five more calls. Most data sets share a few. */
Status huffman_tables(Workspace *workspace, const uint8_t *spec, int is_ac, const Huffman **tables);

/* At least 57 bits, from the top. The lowest is set, so that its place tells how many have been shifted out. */
INLINE uint64_t peek(const uint8_t *data, size_t bit) {
    uint64_t word;
    memcpy(&word, data + bit / 8, sizeof word);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    return word << bit % 8 | 1;
}

INLINE size_t bits_taken(uint64_t bits) { return (size_t)__builtin_ctzll(bits); }

/* The signed number in the top `size` bits. */
INLINE int top_value(uint64_t bits, unsigned size) {
    int value = (int)(bits >> 1 >> (63 - size)), negative = (int)(~(int64_t)bits >> 63);
    return value - (negative & ((1 << size) - 1));
}

INLINE unsigned step_of(const Huffman *table, unsigned symbol) {
    return !table->is_ac || symbol & 15 || symbol == 0xF0 ? (symbol >> 4) + 1 : END_OF_BLOCK;
}

/* Copies a window's leading values. */
typedef void Widen(const Window *window, int16_t *out);

INLINE void portable_widen(const Window *window, int16_t *restrict out) {
    for (int at = 0; at < LEADING; at++) out[at] = window->leading[at];
}

#if HAS_AVX2
AVX2 INLINE void vector_widen(const Window *window, int16_t *out) {
    _mm_storel_epi64((__m128i *)out, _mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)window)));
}
#endif

/* Writes a window's values and moves on, or gives 0 if it does not apply. Zeros may be written past the block's `end`.
 * As in libjpeg, a run that passes the last coefficient lands on it. */
INLINE int take_window(const Window *window, uint64_t *bits, int16_t *coefficients, size_t *next, size_t end, Widen *widen) {
    size_t taken = window->bits;
    if (UNLIKELY(!taken)) return 0;
    widen(window, coefficients + *next);
    *next = MIN(*next + window->step, end);
    coefficients[*next - 1] = (int16_t)((*bits >> (-taken & 63)) + window->offset);
    *bits <<= taken;
    return 1;
}

/* Stands for the DC difference of a block that cannot be read. */
#define DAMAGED_BLOCK INT16_MIN

/* The same for any one symbol. Gives how many bits that took. A pattern that is no code ends the block. */
INLINE size_t take_symbol(const Huffman *table, uint64_t bits, int16_t *coefficients, size_t *next) {
    unsigned code = table->codes[bits >> 56], length = code >> 8, symbol = code & 255;
    size_t end = (*next | 63) + 1;
    if (!code) {
        uint32_t pattern = (uint32_t)(bits >> 48);
        length = 9;
        for (int longer = 9; longer <= 16; longer++) length += pattern >= table->limits[longer];
        if (UNLIKELY(length > 16)) {
            coefficients[end - 64] = DAMAGED_BLOCK;
            *next = end;
            return 16;
        }
        symbol = table->spec[table->offsets[length] + (int32_t)(pattern >> (16 - length))];
    }
    *next = MIN(*next + step_of(table, symbol), end);
    coefficients[*next - 1] = (int16_t)top_value(bits << length, symbol & 15);
    return length + (symbol & 15);
}

#pragma GCC visibility pop
#endif
