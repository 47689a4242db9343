// Recurrent state: a slot for each sequence, whose tokens are adjacent.
#pragma once
#include "common.cuh"

struct Slots {
    Rows rows, table_rows;
    const int *positions, *sequences, *table, *token_slots;
    float *state;
    int count, size;

    // Side 0 is where a sequence starts from, and side 1 where it ends. Null if out of range.
    INLINE float *slot(int sequence, int side) const {
        if (!rows.allows(sequence, table_rows.live())) return nullptr;
        int index = table[2 * sequence + side];
        return rows.allows(index, count) ? state + u64(index) * size : nullptr;
    }

    // Where the state after this token is to be kept, or null.
    INLINE float *token_slot(int token) const {
        int index = token_slots ? token_slots[token] : -1;
        return index >= 0 && rows.allows(index, count) ? state + u64(index) * size : nullptr;
    }

    // Null stands for zeros.
    INLINE const float *past(int first_token) const {
        return positions[first_token] ? slot(sequences[first_token], 0) : nullptr;
    }

    // The token after the last of the sequence.
    INLINE int end(int token) const {
        int low = token + 1, high = rows.live();
        while (low < high) {
            int middle = (low + high) / 2;
            if (sequences[middle] == sequences[token])
                low = middle + 1;
            else
                high = middle;
        }
        return low;
    }
};
