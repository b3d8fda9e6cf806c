KERNEL distances(unsigned char* words, int* lengths, unsigned char* query, int* out, int n, int m) {
    int w = ME, row[129];
    if (w >= n) return;
    for (int j = 0; j <= m; j++) row[j] = j;
    for (int i = 0, length = lengths[w]; i < length; i++) {
        int letter = words[i * n + w], diagonal = row[0], left = row[0] = i + 1;
        for (int j = 0; j < m; j++) {
            int above = row[j + 1];
            row[j + 1] = left = min(min(diagonal + (letter != query[j]), above + 1), left + 1);
            diagonal = above;
        }
    }
    out[w] = row[m];
}

#define EMPTY -1

DEV int first_slot(unsigned h, int size) {
    h = (h ^ h >> 16) * 0x85EBCA6Bu;
    h = (h ^ h >> 13) * 0xC2B2AE35u;
    return (h ^ h >> 16) & (size - 1);
}

KERNEL clear_table(int2* table, int size) {
    if (ME < size) table[ME] = {EMPTY, 0};
}

KERNEL count_keys(int* keys, int2* table, int n, int size) {
    if (ME >= n) return;
    int key = keys[ME], slot = first_slot(key, size), held;
    while ((held = atomicCAS(&table[slot].x, EMPTY, key)) != EMPTY && held != key) slot = (slot + 1) & (size - 1);
    atomicAdd(&table[slot].y, 1);
}

KERNEL look_up(int* keys, int2* table, int* counts, int n, int size) {
    if (ME >= n) return;
    int key = keys[ME], slot = first_slot(key, size);
    int2 entry;
    while ((entry = table[slot]).x != EMPTY && entry.x != key) slot = (slot + 1) & (size - 1);
    counts[ME] = entry.y;
}
