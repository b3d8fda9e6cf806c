KERNEL bfs_levels(int* starts, int* columns, int source, int* level, int* queues, int* sizes, unsigned* arrived, int n) {
    for (int i = ME; i < n; i += ALL) level[i] = -1;
    grid_sync(arrived);
    if (ME == 0) level[source] = sizes[1] = sizes[2] = 0, queues[0] = source, sizes[0] = 1;
    grid_sync(arrived);
    for (int depth = 0, size; (size = ((volatile int*)sizes)[depth % 3]) > 0; depth++) {
        int *now = queues + depth % 2 * n, *later = queues + (1 - depth % 2) * n;
        for (int i = ME; i < size; i += ALL)
            for (int k = starts[now[i]], end = starts[now[i] + 1]; k < end; k++) {
                int other = columns[k];
                if (((volatile int*)level)[other] < 0 && atomicCAS(level + other, -1, depth + 1) < 0)
                    later[atomicAdd(sizes + (depth + 1) % 3, 1)] = other;
            }
        if (ME == 0) sizes[(depth + 2) % 3] = 0;
        grid_sync(arrived);
    }
}

KERNEL share_rank(float* rank, int* degrees, float* shares, int n) {
    if (ME < n) shares[ME] = rank[ME] / max(degrees[ME], 1);
}

KERNEL gather_rank(int* starts, int* sources, float* shares, float damping, float* rank, int n) {
    int i = ME;
    if (i >= n) return;
    float total = 0;
    for (int k = starts[i], end = starts[i + 1]; k < end; k++) total += shares[sources[k]];
    rank[i] = (1 - damping) / n + damping * total;
}

KERNEL relax(int* starts, int* sources, float* lengths, float* distance, float* shorter, int n) {
    int i = ME;
    if (i >= n) return;
    float best = distance[i];
    for (int k = starts[i], end = starts[i + 1]; k < end; k++) best = fminf(best, distance[sources[k]] + lengths[k]);
    shorter[i] = best;
}

KERNEL common_neighbours(const int* starts, const int* columns, int* counts, int n) {
    int i = ME, count = 0;
    if (i >= n) return;
    for (int first = starts[i], end = starts[i + 1], k = first; k < end; k++)
        for (int other = columns[k], a = first, b = starts[other], last = starts[other + 1]; a < end && b < last;) {
            int mine = columns[a], theirs = columns[b];
            count += mine == theirs, a += mine <= theirs, b += theirs <= mine;
        }
    counts[i] = count;
}
