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

KERNEL offer(int* best, int* weights, int* values, int item, int* better, int n) {
    int room = ME;
    if (room >= n) return;
    int weight = weights[item], value = values[item], most = best[room];
    for (int count = 1; count < 4; count++)
        if (count * weight <= room) most = max(most, best[room - count * weight] + count * value);
    better[room] = most;
}

DEV unsigned rotated(unsigned word, int by) { return word << by | word >> (32 - by); }

KERNEL digest(uint4* messages, unsigned* digests, int n) {
    int i = ME;
    if (i >= n) return;
    const unsigned start[] = {0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476, 0xC3D2E1F0};
    const unsigned k[] = {0x5A827999, 0x6ED9EBA1, 0x8F1BBCDC, 0xCA62C1D6};
    unsigned w[16], a = start[0], b = start[1], c = start[2], d = start[3], e = start[4];
    EACH(j, 4) {
        uint4 four = messages[4 * i + j];
        w[4 * j] = four.x, w[4 * j + 1] = four.y, w[4 * j + 2] = four.z, w[4 * j + 3] = four.w;
    }
    EACH(t, 80) {
        if (t >= 16) w[t % 16] = rotated(w[(t - 3) % 16] ^ w[(t - 8) % 16] ^ w[(t - 14) % 16] ^ w[t % 16], 1);
        unsigned f = t < 20 ? (b & c) | (~b & d) : t / 20 == 2 ? (b & c) | (b & d) | (c & d) : b ^ c ^ d;
        unsigned next = rotated(a, 5) + f + e + k[t / 20] + w[t % 16];
        e = d, d = c, c = rotated(b, 30), b = a, a = next;
    }
    const unsigned end[] = {a, b, c, d, e};
    EACH(j, 5) digests[5 * i + j] = start[j] + end[j];
}

KERNEL interpolate(const float* knots, const float* heights, const float* queries, float* out, int count, int n) {
    int i = ME, low = 0, high = count - 1;
    if (i >= n) return;
    float x = queries[i];
    while (high - low > 1) {
        int middle = (low + high) >> 1;
        if (knots[middle] <= x) low = middle;
        else high = middle;
    }
    out[i] = heights[low] + (heights[high] - heights[low]) * (x - knots[low]) / (knots[high] - knots[low]);
}
