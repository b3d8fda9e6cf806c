DEV bool has_four(u64 stones) {
    const int steps[] = {1, 6, 7, 8};
    EACH(k, 4) {
        u64 pairs = stones & stones >> steps[k];
        if (pairs & pairs >> 2 * steps[k]) return true;
    }
    return false;
}

KERNEL rollouts(unsigned* seeds, int games, int* scores, int n) {
    if (ME >= n) return;
    unsigned state = seeds[ME];
    int score = 0;
    for (int game = 0; game < games; game++) {
        u64 mover = 0, taken = 0;
        for (int move = 0; move < 42; move++) {
            state = state * 1664525 + 1013904223;
            unsigned column = (state >> 16) % 7;
            while (taken >> (7 * column + 5) & 1) column = (column + 1) % 7;
            u64 stone = (taken + (1ull << 7 * column)) & ~taken;
            if (has_four(mover | stone)) {
                score += 1 - 2 * (move % 2);
                break;
            }
            mover ^= taken, taken |= stone;
        }
    }
    scores[ME] = score;
}
