/* Running a list of steps on a batch, with as many threads as join in. */
#include <stdatomic.h>
#include <stddef.h>
#include <string.h>

#include "steps.h"

#ifdef _WIN32
#include <windows.h>
#define give_way SwitchToThread
#else
#include <sched.h>
#define give_way sched_yield
#endif

enum { ROWS_A_TASK = 16, ROWS_A_PRODUCT = 120, SPINS = 4000 };

typedef struct {
    const Step *steps;
    Count step_count;
    Count part_tokens; /* as many as run together, so that their rows stay in the cache */
    Count sequences;
    const int64_t *ids, *segments, *positions, *offsets;
    const int64_t *rows, *row_offsets; /* the tokens that the heads read */
    float *scratch;
    float **outputs;
    _Atomic Count taken, done; /* tasks, which are numbered through all parts and steps */
} Job;

/* Some consecutive sequences. A buffer's row 0 is their first token, or the first that is read. */
typedef struct {
    Count first, end;
} Part;

static float *row(const Job *job, Buffer buffer, Count number) {
    return job->scratch + buffer.start + number * buffer.stride;
}

static const int64_t *out_offsets(const Job *job, const Step *step) {
    return step->pruned ? job->row_offsets : job->offsets;
}

static Count rows_of(const Job *job, const Step *step, Part part) {
    return out_offsets(job, step)[part.end] - out_offsets(job, step)[part.first];
}

static void embed(const Job *job, const Step *step, Count token, float *restrict out) {
    Count width = step->out.width;
    const float *word = step->words + job->ids[token] * width;
    const float *segment = step->segments + job->segments[token] * width;
    const float *position = step->positions + job->positions[token] * width;
    for (Count i = 0; i < width; i++) out[i] = word[i] + segment[i] + position[i];
}

static void add(float share, const float *restrict in, float *restrict out, Count width) {
    for (Count i = 0; i < width; i++) out[i] += share * in[i];
}

static void one_row(const Job *job, const Step *step, Part part, Count number) {
    Count first_token = job->offsets[part.first], read = job->row_offsets[part.first] + number;
    size_t bytes = (size_t)step->in.width * sizeof(float);
    float *out = row(job, step->out, number);
    switch (step->kind) {
    case EMBED: embed(job, step, first_token + number, out); break;
    case NORM: normalise(step, row(job, step->in, number), out); break;
    case QUANTISE: quantise(step, row(job, step->in, number), out); break;
    case TAKE: /* a share of a row, added to `other`, which is `out` itself or nothing */
        if (!step->other.width) memset(out, 0, bytes);
        if (step->rows_are_tokens) number = job->rows[read] - first_token;
        add(step->share, row(job, step->in, number), out, step->in.width);
        break;
    case EMIT:
        memcpy(job->outputs[step->output] + read * step->in.width, row(job, step->in, number),
               bytes);
        break;
    }
}

static void one_sequence(const Job *job, const Step *step, Part part, Count task, float *work) {
    Count sequence = part.first + task / step->heads, size = step->out.width / step->heads;
    const int64_t *keys = job->offsets + sequence, *asking = out_offsets(job, step) + sequence;
    Count key_count = keys[1] - keys[0], first_key = keys[0] - job->offsets[part.first];
    Count count = asking[1] - asking[0], first = asking[0] - out_offsets(job, step)[part.first];
    Count column = task % step->heads * size;
    float *out = row(job, step->out, first) + column;
    if (step->kind == ATTEND) {
        const float *seen = row(job, step->other, first_key) + column;
        attend(step, count, row(job, step->in, first) + column, key_count, seen, out, work);
    } else if (count) {
        memset(out, 0, (size_t)size * sizeof(float));
        for (Count key = first_key; key < first_key + key_count; key++)
            add(1 / (float)key_count, row(job, step->in, key), out, size);
        for (Count n = 1; n < count; n++)
            memcpy(out + n * step->out.stride, out, (size_t)size * sizeof(float));
    }
}

static Count blocks(Count count, Count size) { return (count + size - 1) / size; }

static Count tasks_of(const Job *job, const Step *step, Part part) {
    Count rows = rows_of(job, step, part);
    if (step->kind == LINEAR) return blocks(step->out.width, panel) * blocks(rows, ROWS_A_PRODUCT);
    if (step->heads) return (part.end - part.first) * step->heads;
    return blocks(rows, ROWS_A_TASK);
}

static void one_task(const Job *job, const Step *step, Part part, Count task, float *work) {
    Count rows = rows_of(job, step, part);
    if (step->kind == LINEAR) {
        Count down = blocks(rows, ROWS_A_PRODUCT), first = task % down * ROWS_A_PRODUCT;
        const float *skip = step->other.width ? row(job, step->other, first) : NULL;
        linear(step, task / down * panel, smaller(rows - first, ROWS_A_PRODUCT),
               row(job, step->in, first), skip, row(job, step->out, first));
    } else if (step->heads) {
        one_sequence(job, step, part, task, work);
    } else {
        Count end = smaller(rows, (task + 1) * ROWS_A_TASK);
        for (Count n = task * ROWS_A_TASK; n < end; n++) one_row(job, step, part, n);
    }
}

static void wait_for(Job *job, Count tasks) {
    for (Count spins = 0; atomic_load(&job->done) < tasks; spins++)
        if (spins > SPINS) give_way();
}

/* Takes tasks until none is left. One thread can do them all, so a late one holds up no other. */
EXPORTED void run(Job *job, float *work) {
    Count before = 0, mine = atomic_fetch_add(&job->taken, 1);
    for (Part part = {0, 0}; part.end < job->sequences;) {
        part.first = part.end++;
        Count limit = job->offsets[part.first] + job->part_tokens;
        while (part.end < job->sequences && job->offsets[part.end + 1] <= limit) part.end++;
        for (const Step *step = job->steps; step < job->steps + job->step_count; step++) {
            Count tasks = tasks_of(job, step, part);
            for (; mine < before + tasks; mine = atomic_fetch_add(&job->taken, 1)) {
                wait_for(job, before);
                one_task(job, step, part, mine - before, work);
                atomic_fetch_add(&job->done, 1);
            }
            before += tasks;
        }
    }
    wait_for(job, before);
}
