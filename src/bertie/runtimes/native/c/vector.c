/* The kernels, written once for vectors of any width. */
#include <math.h>

#include "vectors.h"

enum { PANEL = COLUMNS * LANES, KEYS_AT_ONCE = 8, QUERIES_AT_ONCE = 4 };
const Count panel = PANEL, largest_weight = LARGEST_WEIGHT;

/* Adding this rounds a small float, and leaves the whole number in its lowest bits. */
static const float ROUNDER = 12582912.f;
static const float LOG2_E = 1.44269504f;

INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & INT32_MAX); }

/* 2 to the power of x, for x up to 0, within 2e-7. It stops falling before denormals are near. */
INLINE Floats power_of_two(Floats x) {
    x = at_least(x, splat(-60));
    Floats rounded = x + (ROUNDER + 127), f = x - (rounded - (ROUNDER + 127));
    Floats power = f * 0.00132764948f + 0.00967554934f;
    power = (((power * f + 0.0555071328f) * f + 0.240221196f) * f + 0.693146967f) * f + 1;
    typedef uint32_t Bits __attribute__((vector_size(sizeof x)));
    return power * (Floats)((Bits)rounded << 23);
}

/* x Φ(x) is max(x, 0) - |x| Φ(-|x|). The polynomial is log2 of that Φ. It errs by 1e-6. */
INLINE Floats gelu(Floats x) {
    Floats a = magnitude(x), log = a * -0.000487607107f + 0.00719425794f;
    log = (((log * a - 0.0521314178f) * a - 0.459620272f) * a - 1.15098221f) * a - 1.0000051f;
    return at_least(x, splat(0)) - a * power_of_two(log);
}

INLINE Floats hyperbolic_tangent(Floats x) {
    Floats small = power_of_two(magnitude(x) * (-2 * LOG2_E));
    return (Floats)((Ints)((1 - small) / (1 + small)) | ((Ints)x & INT32_MIN));
}

INLINE Floats activated(Floats x, Count activation) {
    switch (activation) {
    case GELU: return gelu(x);
    case GELU_TANH:
        return x * (1 + hyperbolic_tangent(x * (0.79788456f + 0.03567741f * x * x))) / 2;
    case RELU: return at_least(x, splat(0));
    default: return hyperbolic_tangent(x);
    }
}

void normalise(const Step *step, const float *in, float *out) {
    Count width = step->in.width, whole = width - width % LANES;
    const float *gain = step->gain, *bias = step->bias;
    Floats sums = {0}, squares = {0};
    for (Count i = 0; i < width; i += LANES) sums += load_some(in + i, width - i);
    float mean = total_of(sums) / (float)width;
    for (Count i = 0; i < whole; i += LANES)
        squares += (load(in + i) - mean) * (load(in + i) - mean);
    float sum = total_of(squares);
    for (Count i = whole; i < width; i++) sum += (in[i] - mean) * (in[i] - mean);
    float scale = 1 / sqrtf(sum / (float)width + step->epsilon);
    for (Count i = 0; i < whole; i += LANES)
        store(out + i, (load(in + i) - mean) * scale * load(gain + i) + load(bias + i));
    for (Count i = whole; i < width; i++) out[i] = (in[i] - mean) * scale * gain[i] + bias[i];
}

/* `usual` and the bytes of `out` go on to a whole number of vectors. */
void quantise(const Step *step, const float *in, float *out) {
    Count width = step->in.width;
    const float *usual = step->usual;
    Ints bits = {0}; /* compared as whole numbers, NaN is the largest, and so is never lost */
    for (Count i = 0; i < width; i += LANES)
        bits = larger(bits, (Ints)magnitude(load_some(in + i, width - i) * load(usual + i)));
    union {
        int32_t bits;
        float value;
    } largest = {largest_of(bits)};
    float scale = largest.value / (float)(255 - step->zero);
    if (scale < step->least_scale) scale = step->least_scale;
    float inverse = 1 / scale, shift = ROUNDER + (float)step->zero;
    for (Count i = 0; i < width; i += LANES) {
        Floats x = load_some(in + i, width - i) * load(usual + i);
        store_bytes((uint8_t *)(out + BYTES_AT) + i, (Ints)(x * inverse + shift));
    }
    for (Count i = 0; i < step->exact; i++) out[i] = in[step->outliers[i]];
    out[SCALE_AT] = scale;
}

#define EACH_CELL \
    UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int c = 0; c < COLUMNS; c++)

/* Some rows by one panel. `soon` is memory that a later tile needs, and is fetched meanwhile. */
INLINE void tile(const Step *step, const int height, Count first, const float *in,
                 const float *skip, float *out, uintptr_t soon) {
    const Count stride = step->in.stride, fours = step->fours, exact = step->exact;
    Floats sums[ROWS][COLUMNS];
    if (fours) {
        Ints whole[ROWS][COLUMNS];
        int32_t zero = (int32_t)step->zero - BYTE_SHIFT;
        EACH_CELL whole[r][c] = (Ints)load(step->sums + first + c * LANES) * -zero;
        const int8_t *weights = step->weights + 4 * first * fours;
        for (Count i = 0; i < fours; i++, weights += 4 * PANEL) {
            __builtin_prefetch((const void *)(soon + (uintptr_t)i * PANEL), 0, 2);
            EACH_CELL {
                int32_t bytes;
                memcpy(&bytes, in + r * stride + BYTES_AT + i, 4);
                whole[r][c] =
                    dot(whole[r][c], bytes - (Ints){0}, (Ints)load(weights + 4 * c * LANES));
            }
        }
        EACH_CELL {
            Floats scale = in[r * stride + SCALE_AT] * load(step->scales + first + c * LANES);
            Floats bias = load(step->bias + first + c * LANES);
            sums[r][c] = __builtin_convertvector(whole[r][c], Floats) * scale + bias;
        }
    } else {
        EACH_CELL sums[r][c] = load(step->bias + first + c * LANES);
    }
    const float *weights = step->exact_weights + first * exact;
    for (Count i = 0; i < exact; i++, weights += PANEL)
        EACH_CELL sums[r][c] += in[r * stride + i] * load(weights + c * LANES);
    const Count skip_stride = step->other.stride, out_stride = step->out.stride;
    if (skip) EACH_CELL sums[r][c] += load(skip + r * skip_stride + first + c * LANES);
    EACH_CELL store(out + r * out_stride + first + c * LANES, sums[r][c]);
}

INLINE void activate(Count activation, Count rows, Count stride, float *out) {
    for (Count row = 0; row < rows; row++, out += stride)
        UNROLLED for (int c = 0; c < PANEL; c += LANES)
            store(out + c, activated(load(out + c), activation));
}

/* The rows of `skip` and `out` go on to a whole panel. A step has an activation or a skip. */
void linear(const Step *step, Count first, Count rows, const float *in, const float *skip,
            float *out) {
    uintptr_t bytes = (uintptr_t)(4 * PANEL * step->fours);
    uintptr_t next_panel = (uintptr_t)step->weights + (uintptr_t)(first / PANEL + 1) * bytes;
    for (Count row = 0, height, number = 0; row < rows; row += height, number++) {
        const float *x = in + row * step->in.stride;
        const float *added = skip ? skip + row * step->other.stride : NULL;
        float *y = out + row * step->out.stride;
        uintptr_t soon = next_panel + (uintptr_t)smaller(number, 3) * bytes / 4;
        height = rows - row >= ROWS ? ROWS : smaller(rows - row, 3);
        if (height == ROWS) tile(step, ROWS, first, x, added, y, soon);
        else if (height == 3) tile(step, 3, first, x, added, y, soon);
        else if (height == 2) tile(step, 2, first, x, added, y, soon);
        else tile(step, 1, first, x, added, y, soon);
        if (step->activation == GELU) activate(GELU, height, step->out.stride, y + first);
        else if (step->activation) activate(step->activation, height, step->out.stride, y + first);
    }
}

/* Each key's score for a vector of queries, as a power of 2, and each query's highest. */
INLINE Floats score(const float *queries, Count size, const float *keys, Count count, Count stride,
                    float *scores) {
    Floats highest = splat(-INFINITY);
    for (Count first = 0; first < count; first += KEYS_AT_ONCE) {
        Floats sums[KEYS_AT_ONCE] = {{0}};
        const float *rows[KEYS_AT_ONCE];
        UNROLLED for (int k = 0; k < KEYS_AT_ONCE; k++)
            rows[k] = keys + smaller(first + k, count - 1) * stride;
        for (Count i = 0; i < size; i++)
            UNROLLED for (int k = 0; k < KEYS_AT_ONCE; k++)
                sums[k] += rows[k][i] * load(queries + i * LANES);
        UNROLLED for (int k = 0; k < KEYS_AT_ONCE; k++) {
            highest = at_least(sums[k], highest);
            store(scores + smaller(first + k, count - 1) * LANES, sums[k]);
        }
    }
    return highest;
}

/* Two vectors of channels for a few queries, of which `left` channels and `rows` queries exist. */
INLINE void mix(const float *shares, const float *factors, const float *values, Count count,
                Count stride, Count left, Count rows, float *out, Count out_stride) {
    Floats sums[QUERIES_AT_ONCE][2] = {{{0}}};
    for (Count key = 0; key < count; key++, values += stride, shares += LANES) {
        Floats low = load_some(values, left), high = load_some(values + LANES, left - LANES);
        UNROLLED for (int q = 0; q < QUERIES_AT_ONCE; q++) {
            sums[q][0] += shares[q] * low;
            sums[q][1] += shares[q] * high;
        }
    }
    UNROLLED for (int q = 0; q < QUERIES_AT_ONCE; q++) {
        if (q >= rows) break;
        store_some(out + q * out_stride, sums[q][0] * factors[q], left);
        store_some(out + q * out_stride + LANES, sums[q][1] * factors[q], left - LANES);
    }
}

/* Each lane is a query, so the softmax needs no sum across lanes, and no key is moved. */
void attend(const Step *step, Count query_count, const float *queries, Count key_count,
            const float *keys, float *out, float *work) {
    const Count size = step->out.width / step->heads, stride = step->other.stride;
    const Count in_stride = step->in.stride, out_stride = step->out.stride;
    const float *values = keys + step->out.width, scale = LOG2_E / sqrtf((float)size);
    float *turned = work, *scores = work + size * LANES, factors[LANES];
    for (Count first = 0; first < query_count; first += LANES) {
        Count count = smaller(query_count - first, LANES);
        for (Count i = 0; i < size; i++) store(turned + i * LANES, splat(0));
        for (Count q = 0; q < count; q++)
            UNROLLED for (Count i = 0; i < size; i++)
                turned[i * LANES + q] = queries[(first + q) * in_stride + i];

        Floats highest = score(turned, size, keys, key_count, stride, scores), total = {0};
        for (Count key = 0; key < key_count; key++) {
            Floats share = power_of_two((load(scores + key * LANES) - highest) * scale);
            store(scores + key * LANES, share);
            total += share;
        }
        store(factors, 1 / total);

        for (Count q = 0; q < count; q += QUERIES_AT_ONCE) {
            float *to = out + (first + q) * out_stride;
            Count i = 0;
            for (; i + 2 * LANES <= size; i += 2 * LANES)
                mix(scores + q, factors + q, values + i, key_count, stride, 2 * LANES, count - q,
                    to + i, out_stride);
            if (i < size)
                mix(scores + q, factors + q, values + i, key_count, stride, size - i, count - q,
                    to + i, out_stride);
        }
    }
}
